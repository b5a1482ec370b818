"""A JSON extraction task: generated sentences about people, and the schema of their records."""

import random

PERSON_SCHEMA = {
    "type": "object",
    "properties": {
        "first_name": {"type": "string"},
        "last_name": {"type": "string"},
        "age": {"type": "integer"},
        "occupation": {"type": "string"},
        "city": {"type": "string"},
        "employment_type": {"enum": ["full-time", "part-time", "freelance"]},
        "has_children": {"type": "boolean"},
    },
    "additionalProperties": False,
}
PERSON_SCHEMA["required"] = list(PERSON_SCHEMA["properties"])

FIRST_NAMES = ("Maria", "James", "Aiko", "Omar", "Ingrid", "Pedro", "Leila", "Tom", "Nina", "Ravi")
LAST_NAMES = ("Silva", "Novak", "Tanaka", "Haddad", "Berg", "Okafor", "Miller", "Rossi", "Kim")
OCCUPATIONS = ("nurse", "software engineer", "teacher", "chef", "translator", "carpenter")
CITIES = ("Lisbon", "Chicago", "Osaka", "Cairo", "Oslo", "Lagos", "Toronto", "Milan", "Seoul")


def generate_extraction_prompt(seed: int) -> str:
    generator = random.Random(seed)
    name = f"{generator.choice(FIRST_NAMES)} {generator.choice(LAST_NAMES)}"
    employment_type = generator.choice(PERSON_SCHEMA["properties"]["employment_type"]["enum"])
    return (
        "Extract the person's details from this text as JSON.\n\n"
        f"{name}, {generator.randint(21, 64)}, lives in {generator.choice(CITIES)}, works as a "
        f"{employment_type} {generator.choice(OCCUPATIONS)} and has "
        f"{generator.choice(['no', 'two', 'three'])} children."
    )

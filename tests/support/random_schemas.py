"""Generates JSON schemas that combine every keyword that Caravan enforces."""

import random

PROPERTY_NAMES = (
    *("name", "age", "city", "tags", "price", "id", "kind", "items", "note", "created_at"),
    *("größe", "名前", 'say "hi"', "a/b", "path\\to"),
)
FORMATS = (
    *("date", "time", "date-time", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid"),
)
PATTERNS = (
    r"^[A-Z]{2}-\d{3,5}$",
    r"^(red|green|blue)( and (red|green|blue))?$",
    r"^[a-z]+_[0-9]$",
    r'^"\w{1,8}"\\$',
    r"^#[0-9a-f]{6}$",
    r"^[α-ω]{1,4}$",
    r"^The ",
)
ENUM_VALUES = ("low", "high", "a b", 'q"', "é\n", 0, 7, -2.5, True, None, [1, "x"], {"k": 1})


def generate_string_schema(generator):
    min_length = generator.randint(0, 6)
    lengths = {"minLength": min_length, "maxLength": min_length + generator.randint(1, 30)}
    keywords = generator.choice(
        [
            {},
            lengths,
            lengths,
            {"format": generator.choice(FORMATS)},
            {"pattern": generator.choice(PATTERNS)},
            {"pattern": r"^x[a-z0-9]*$", **lengths},
        ]
    )
    return {"type": "string", **keywords}


def generate_number_schema(generator):
    is_integer = generator.random() < 0.6
    scale = 10 ** generator.randint(0, 6)
    minimum = generator.randint(-scale, scale)
    maximum = minimum + generator.randint(30, 30 + scale)
    if not is_integer:
        minimum, maximum = minimum / 100, maximum / 100
    schema = {"type": "integer" if is_integer else "number"}
    if generator.random() < 0.7:
        schema[generator.choice(["minimum", "exclusiveMinimum"])] = minimum
    if generator.random() < 0.7:
        schema[generator.choice(["maximum", "exclusiveMaximum"])] = maximum
    if is_integer and generator.random() < 0.3:
        schema["multipleOf"] = generator.choice([2, 3, 7, 25])
    return schema


def generate_scalar_schema(generator):
    return generator.choice(
        [
            generate_string_schema(generator),
            generate_string_schema(generator),
            generate_number_schema(generator),
            generate_number_schema(generator),
            {"type": generator.choice(["boolean", ["boolean", "null"], ["integer", "null"]])},
            {"enum": generator.sample(ENUM_VALUES, 4)},
            {"type": "integer", "enum": [1, 2.5, "3", 40, 500], "maximum": 100},
            {"$ref": "#/$defs/count", "maximum": generator.randint(1, 99)},
        ]
    )


def generate_object_schema(generator, depth):
    names = generator.sample(PROPERTY_NAMES, generator.randint(1, 4))
    schema = {
        "type": "object",
        "properties": {name: generate_value_schema(generator, depth - 1) for name in names},
        "required": [name for name in names if generator.random() < 0.7],
    }
    additional_keywords = {
        "additionalProperties": {"type": "null"},
        "maxProperties": len(names) + 1,
    }
    return schema | generator.choice([{}, {}, {"additionalProperties": False}, additional_keywords])


def generate_array_schema(generator, depth):
    min_items = generator.randint(0, 2)
    schema = {
        "type": "array",
        "items": generate_value_schema(generator, depth - 1),
        "minItems": min_items,
        "maxItems": min_items + generator.randint(1, 2),
    }
    if generator.random() < 0.3:
        schema["prefixItems"] = [generate_scalar_schema(generator)]
    return schema


def generate_combined_schema(generator, depth):
    first, second = (generate_value_schema(generator, depth - 1) for _ in range(2))
    tagged_branches = [
        {"properties": {"tag": {"const": tag}, "value": value}, "required": ["tag", "value"]}
        for tag, value in (("first", first), ("second", second))
    ]
    return generator.choice(
        [
            {"anyOf": [first, second, {"type": "null"}]},
            {"type": "object", "oneOf": tagged_branches},
            {"allOf": [tagged_branches[0], {"properties": {"x": second}, "required": ["x"]}]},
            {
                "type": "object",
                "propertyNames": {"pattern": "^[a-f]{1,3}$"},
                "additionalProperties": first,
                "maxProperties": 2,
            },
            {"$ref": "#/$defs/list"},
        ]
    )


def generate_value_schema(generator, depth):
    if depth == 0 or generator.random() < 0.6:
        return generate_scalar_schema(generator)
    generate_selected_schema = generator.choice(
        [generate_object_schema, generate_array_schema, generate_combined_schema]
    )
    return generate_selected_schema(generator, depth)


def generate_schema(seed):
    """Returns the same schema for the same `seed`."""
    generator = random.Random(seed)
    generate_selected_schema = generator.choice(
        [generate_object_schema] * 3 + [generate_array_schema, generate_combined_schema]
    )
    next_node = {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/list"}]}
    definitions = {
        "count": {"type": "integer", "minimum": 0},
        "list": {"type": "object", "properties": {"next": next_node}, "required": ["next"]},
    }
    return generate_selected_schema(generator, depth=2) | {"$defs": definitions}

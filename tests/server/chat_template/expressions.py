"""Generates templates that exercise the operators, filters, tests, methods and tags."""

from random import Random

VARIABLES = {
    "text": "  Hello, wörld! <b>\n\tit's ß\n",
    "numbers": [3, 1, 2.5, -4, 1],
    "words": ["pear", "Apple", "fig", "apple", ""],
    "record": {"b": 1, "A": [1, {"c": None}], "items": "é", "z": True},
    "people": [{"name": "Bo", "age": 30}, {"name": "al", "age": 4, "pet": "cat"}],
}
ATOMS = [
    *VARIABLES,
    *VARIABLES,
    *["0", "1", "2", "3", "(-1)", "(-3)", "2.5", "1e16", "true", "false", "none", "missing"],
    *["''", "'a'", "'l'", "' '", "'a,b,,c'", "'12'", "'1.5'", "'name'", "'age'", "'b'", "'Ab cD'"],
    *["[]", "(1, 'a')", "{}", "[[1, 2], ['a', 'b']]", "{'k': 'v', 2: 3}"],
]
OPERATORS = "+ - * / // % ~ == != < <= > >= in and or"
FILTERS = """abs capitalize default dictsort e first float indent int items|list join last length
    list lower max min reverse|list round select|list reject|list sort string sum title tojson trim
    unique|list upper default(@) float(@) indent(@) int(@) join(@) trim(@) dictsort(@)"""
TESTS = """boolean defined even false float integer iterable lower mapping none number odd sequence
    string true undefined upper"""
NULLARY_METHODS = """capitalize isalnum isalpha isdigit islower isspace lower lstrip rsplit split
    splitlines strip title upper"""
UNARY_METHODS = """count endswith find index join partition removeprefix rfind rpartition rsplit
    rstrip split startswith"""
# Each "@" in a pattern is an operand.
PATTERNS = [
    *[f"(@ {operator} @)" for operator in [*OPERATORS.split(), "not in"]],
    *[f"(@|{name})" for name in FILTERS.split()],
    *[f"(@ is {name})" for name in TESTS.split()],
    *[f"@.{name}()" for name in NULLARY_METHODS.split()],
    *[f"text.{name}(@)" for name in UNARY_METHODS.split()],
    *["(not @)", "(-@)", "(@ if @ else @)", "(@ if @)", "[@, @]", "{'x': @}", "@[@]", "@.name"],
    # Jinja2 ignores a type error in a slice of a constant, so only variables are sliced.
    *["text[::@]", "words[@:]", "text[@:@]", "numbers[@:@:@]", "(@ < @ < @)", "@.get(@, @)"],
    *["(@|replace(@, @))", "@.replace(@, @)", "text.split(@, 1)", "text.rsplit(@, 2)"],
    *["(@|map(attribute=@)|list)", "(@|selectattr(@)|list)", "(@|select('gt', @)|list)"],
    *["(@|sort(attribute=@))", "(@|tojson(indent=1))", "(@|sort(true))", "(@|map('string')|list)"],
    *["('%s-%r' % (@, @))", "'{}|{!r}'.format(@, @)", "(range(@, @)|list)", "numbers.index(@)"],
]
WHITESPACE = ["", "", " ", "\n", "  \n  ", "\n\n", "\t", "x", "\r\n", " y "]


def generate_expression(random: Random, depth: int) -> str:
    if depth == 0:
        return f"({random.choice(ATOMS)})"
    first_part, *parts = random.choice(PATTERNS).split("@")
    return first_part + "".join(
        generate_expression(random, random.randrange(depth)) + part for part in parts
    )


def generate_tag(random: Random, delimiter: str, content: str) -> str:
    markers = ["", "", "", "-", "+"]
    closing = "}}" if delimiter == "{" else delimiter + "}"
    closing_marker = random.choice(markers[:-1] if delimiter == "{" else markers)
    tag = f"{{{delimiter}{random.choice(markers)} {content} {closing_marker}{closing}"
    return random.choice(WHITESPACE) + tag + random.choice(WHITESPACE)


def generate_statements(random: Random, depth: int) -> str:
    """Exercises whitespace control and scoping."""

    def generate_block(opening: str, *closings: str) -> str:
        return generate_tag(random, "%", opening) + "".join(
            generate_statements(random, depth - 1) + generate_tag(random, "%", closing)
            for closing in closings
        )

    statements = []
    for _ in range(random.randrange(4)):
        target, source = random.choices("abc", k=2)
        leaves = [
            ("{", source),
            ("#", "comment"),
            ("%", f"set {target} = {source} ~ {random.randrange(10)}"),
        ]
        blocks = [
            (f"if {source}", "else", "endif"),
            (f"for {target} in [1, 2]", "endfor"),
            (f"for {target} in {source}|string", "else", "endfor"),
            (f"set {target}", "endset"),
            (f"with {target} = {source}", "endwith"),
            ("filter upper", "endfilter"),
            ("generation", "endgeneration"),
        ]
        is_block = depth > 0 and random.random() < 0.4
        statements.append(
            generate_block(*random.choice(blocks))
            if is_block
            else generate_tag(random, *random.choice(leaves))
        )
    return "".join(statements)


def generate_source(random: Random) -> str:
    if random.random() < 0.1:
        return generate_statements(random, depth=2)
    return "{{ [" + generate_expression(random, random.randint(1, 3)) + "] }}"

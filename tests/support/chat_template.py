"""A minimal chat template for the tiny random model, which has none."""

PLAIN_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_chat_template(model_directory):
    (model_directory / "chat_template.jinja").write_text(PLAIN_CHAT_TEMPLATE)

"""lm-eval scores a multiple-choice task through the HTTP port as it does with transformers."""

import json
import sys

import datasets
import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager

from tests.support.system_test_case import SystemTestCase

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASK_NAME = "local_questions"
# Of a choice's summed log-probability, in nats, against transformers in fp32.
MAX_LOGPROB_ERROR = 0.2

# By default, loading even a local file sends a usage count to Hugging Face.
datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False

# Each entry has a question, the correct choice, and the other choices.
QUESTIONS = [
    (
        "What is the capital of France?",
        "The capital of France is Paris",
        "Madrid",
        "Reykjavík",
        "São Paulo",
    ),
    ("Which animal has a hump?", "A camel", "A trout", "A sparrow", "A wasp"),
    ("What is 7 times 8?", "56", "54", "64", "49"),
    ("Which planet is closest to the Sun?", "Mercury", "Saturn", "Neptune", "Mars"),
    ("What do bees make?", "Honey and wax", "Silk", "Cheese", "Paper and ink"),
    ("At what temperature does water boil?", "100 °C", "10 °C", "-40 °C", "500 °C"),
    ("Which word is Japanese for water?", "水", "火", "山", "木"),
    ("Who wrote Hamlet?", "William Shakespeare", "Jane Austen", "Homer", "Leo Tolstoy"),
    ("Which gas do plants absorb?", "Carbon dioxide", "Helium", "Neon", "Argon"),
    ("Which Python call prints text?", 'print("a")', "echo a", "puts :a", "cout << a;"),
    ("How many legs does a spider have?", "Eight", "Six", "Four", "Ten"),
    ("Which ocean is the largest?", "The Pacific", "The Arctic", "The Indian", "The Atlantic"),
]


def build_task_documents():
    for index, (question, *choices) in enumerate(QUESTIONS):
        label = index % len(choices)
        choices.insert(label, choices.pop(0))
        yield {"question": question, "choices": choices, "label": label}


class LmEvalTest(SystemTestCase):
    def evaluate_model(self, model):
        """Returns the accuracies, and (log-probability, is_greedy) for each choice."""
        documents = "\n".join(json.dumps(document) for document in build_task_documents())
        task = {
            "task": TASK_NAME,
            "dataset_path": "json",
            "dataset_kwargs": {
                "data_files": {"test": str(self.write_file("task.jsonl", documents))},
                "cache_dir": str(self.temp_directory / "datasets"),
            },
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "Question: {{question}}\nAnswer:",
            "doc_to_choice": "choices",
            "doc_to_target": "label",
            "metric_list": [
                {"metric": name, "aggregation": "mean", "higher_is_better": True}
                for name in ("acc", "acc_norm")
            ],
        }
        results = lm_eval.simple_evaluate(
            model, tasks=[task], task_manager=TaskManager(include_defaults=False), bootstrap_iters=0
        )
        metrics = results["results"][TASK_NAME]
        samples = results["samples"][TASK_NAME]
        scores = [score for sample in samples for score in sample["filtered_resps"]]
        return (metrics["acc,none"], metrics["acc_norm,none"]), scores

    def test_local_completions_equals_transformers(self):
        # transformers downloads the model first, within no start-up timeout.
        expected_accuracies, expected_scores = self.evaluate_model(
            HFLM(MODEL, dtype="float32", device="cpu", batch_size=8)
        )
        server = self.start_server("--model", MODEL, "--http-listen", "127.0.0.1:0")
        url = f"http://{server.http_address}/v1/completions"
        accuracies, scores = self.evaluate_model(
            LocalCompletionsAPI(base_url=url, model=MODEL, batch_size=8)
        )

        self.assertEqual(len(scores), 4 * len(QUESTIONS))
        pairs = list(zip(scores, expected_scores, strict=True))
        max_error = max(abs(score[0] - expected[0]) for score, expected in pairs)
        print(f"accuracies {accuracies}, largest error {max_error:.4f}", end=" ", file=sys.stderr)
        self.assertLess(max_error, MAX_LOGPROB_ERROR)
        greedy_flags = [score[1] for score in scores]
        self.assertEqual(greedy_flags, [score[1] for score in expected_scores])
        self.assertIn(True, greedy_flags)
        self.assertEqual(accuracies, expected_accuracies)

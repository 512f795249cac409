"""Runs lm-evaluation-harness on the questions beside this file, which are model-written, and prints what it measured.

Arguments: the back end's name, and its options as JSON.
"""

import json
import sys
from pathlib import Path

import lm_eval
from lm_eval.tasks import TaskManager

QUESTIONS = {
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": str(Path(__file__).with_name("questions.jsonl"))}},
    "test_split": "test",
}
TASKS = [
    QUESTIONS
    | {
        "task": "choose",
        "output_type": "multiple_choice",
        "doc_to_text": "start",
        "doc_to_choice": "endings",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    },
    QUESTIONS
    | {
        "task": "continue",
        "output_type": "generate_until",
        "doc_to_text": "start",
        "doc_to_target": "{{ endings[right] }}",
        "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 4, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
]

if __name__ == "__main__":
    found = lm_eval.simple_evaluate(
        model=sys.argv[1],
        model_args=json.loads(sys.argv[2]),
        tasks=TASKS,
        # Indexing the thousands of tasks that it ships with takes many seconds.
        task_manager=TaskManager(include_defaults=False),
        batch_size=8,
        bootstrap_iters=0,
    )
    answers = {task: [one for row in rows for one in row["filtered_resps"]] for task, rows in found["samples"].items()}
    print(json.dumps(answers | {"accuracy": found["results"]["choose"]["acc,none"]}))

from dataclasses import dataclass
from pathlib import Path

from lora_ens.cli.arguments import run
from lora_ens.data import Need, open_table, seed_for, stream, write_table


@dataclass(frozen=True)
class RatingRun:
    """Which reviews to take.

    Args:
        data: The file of women's clothing reviews (Nick Brooks, CC0).
        out: The folder for train.jsonl and test.jsonl. No product is in both.
        train_size: Reviews in the first.
        test_size: Reviews in the second.
    """

    data: str
    out: str = "reports/ratings"
    train_size: int = 1200
    test_size: int = 600


def main(plan: RatingRun) -> None:
    """Turn reviews into a classification task. The review is the context, so it is read only once."""
    sheet = open_table(
        plan.data, [Need([name]) for name in ("Clothing ID", "Title", "Review Text", "Rating")]
    )
    reviews = [row for row in sheet.rows() if row["Review Text"]]
    parts: dict[str, list[dict]] = {"train": [], "test": []}
    for row in map(reviews.__getitem__, stream("ratings").permutation(len(reviews))):
        text = f"{row['Title']}\n{row['Review Text']}".strip()
        part = "train" if seed_for(row["Clothing ID"]) % 3 else "test"
        parts[part].append({"context": text, "prompt": "Stars?", "answer": row["Rating"]})
    for (name, rows), size in zip(parts.items(), (plan.train_size, plan.test_size)):
        write_table(Path(plan.out, f"{name}.jsonl"), ["context", "prompt", "answer"], rows[:size].__iter__)


if __name__ == "__main__":
    run(main)

"""docs/reference/buckets.md, from the catalog. `make docs` writes it, and a test holds it current."""

from modelyard.broker.buckets import catalog

INTRODUCTION = """\
# Buckets

Modelyard keeps whatever changes back and forth in NATS key-value buckets. Each bucket has an owner, which decides what
its rows mean. Any service may read a bucket, but only the owner and the other writers in this table may change it.
`modelyard backup` saves the buckets that must last.

The arena also owns an object store, `modelyard_tallies`. It holds the count of battles for each pair of models, and is
saved after every 10,000 battles. The arena computes the tallies and the standings again if they are lost.

| Bucket | Holds | Owner | Other writers | In backups |
|---|---|---|---|---|
"""


def page():
    return INTRODUCTION + "".join(
        f"| `{spec.name}` | {spec.holds} | {spec.owner or 'every service'} | {', '.join(spec.other_writers)} "
        f"| {'yes' if spec.is_backed_up else 'no'} |\n"
        for spec in catalog.ALL
    )


if __name__ == "__main__":
    print(page(), end="")

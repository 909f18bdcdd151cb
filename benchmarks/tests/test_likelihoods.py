"""The likelihoods' table is drawn from its raw rows."""

from benchmarks import harness, likelihoods


def test_the_docs_show_the_stored_rows():
    page = (harness.TABLES / f"{likelihoods.NAME}.md").read_text()
    assert page == likelihoods.page(harness.read_rows(likelihoods.NAME))

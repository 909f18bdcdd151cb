"""What the site adds to the Markdown: the reference, links into it, and each recipe's file."""

import functools
import inspect
import re
from collections import defaultdict
from pathlib import Path

from docutils import nodes
from sphinx import addnodes
from sphinx.transforms import SphinxTransform
from sphinx.util.docutils import SphinxDirective

import safeops
from benchmarks import harness

PUBLIC = {
    **{f"safeops.{name}": getattr(safeops, name) for name in safeops.__all__ if name != "nn"},
    **{f"safeops.nn.{name}": getattr(safeops.nn, name) for name in safeops.nn.__all__},
}
SECTIONS = {
    "_ops": "Elementwise",
    "reduces": "Reductions and vectors",
    "matrices": "Matrices and rotations",
    "_losses": "Losses",
    "nn": "Loss modules",
    "_diagnose": "Diagnosis",
    "_engine": "Settings",
}


def section_of(member):
    if re.search("cholesky|decompositions|matrix|rotation|spectral", member.__module__):
        return SECTIONS["matrices"]
    package = member.__module__.split(".")[1]
    reduces = package == "_ops" and {"dim", "x1"} & set(inspect.signature(member).parameters)
    return SECTIONS["reduces" if reduces else package]


def reference_lines():
    """For each section, a table of summaries and then the docstrings, in reStructuredText."""
    for title in SECTIONS.values():
        names = [name for name, member in PUBLIC.items() if section_of(member) == title]
        yield from (title, "-" * len(title), "", ".. autosummary::", "   :signatures: none", "")
        yield from (f"   ~{name}" for name in names)
        for name in names:
            kind = "class" if inspect.isclass(PUBLIC[name]) else "function"
            yield from ("", f".. auto{kind}:: {name}", "")


class Reference(SphinxDirective):
    def run(self):
        return self.parse_text_to_nodes("\n".join(reference_lines()), allow_section_headings=True)


@functools.cache
def measured_errors():
    """The worst float32 error of each operator's value and gradient, over paths and variants."""
    worst = defaultdict(dict)
    for row in harness.read_rows("matrices-accuracy"):
        if row["code"] == "safeops":
            errors = worst["safeops." + row["operator"]]
            errors[row["part"]] = max(errors.get(row["part"], 0), float(row["ulp"]))
    for row in harness.read_rows("accuracy") + harness.read_rows("accuracy_reductions"):
        if row["dtype"] == "float32" and row["implementation"] in ("plain", "fused", "torch.func"):
            errors = worst["safeops." + row["operator"].partition("-")[0]]
            result = row["result"].split()[0]
            errors[result] = max(errors.get(result, 0), float(row["ulp"]))
    return worst


def append_accuracy(app, what, name, member, options, lines):
    if errors := measured_errors().get(name):
        figures = ", ".join(f"{result} {ulp:.1f} ULP" for result, ulp in errors.items())
        lines.append(f":Accuracy: :doc:`Measured <accuracy>` in float32: {figures}.")


class LinkNames(SphinxTransform):
    """Makes inline code that starts with a public name a link to its entry in the reference."""

    default_priority = 500

    def apply(self):
        for code in list(self.document.findall(nodes.literal)):
            match = re.fullmatch(r"(?:so\.|safeops\.)?([\w.]+)(\(.*\))?", code.astext())
            target = match and f"safeops.{match[1]}"
            taken = nodes.title | nodes.reference | addnodes.pending_xref
            if target in PUBLIC and not isinstance(code.parent, taken):
                link = addnodes.pending_xref(refdomain="py", reftype="obj", reftarget=target)
                code.replace_self(link)
                link += code


def append_recipe(app, docname, source):
    """A page ends with the file of the same name, which in the repository lies beside it."""
    file = Path(app.env.doc2path(docname)).with_suffix(".py")
    if docname.startswith("cookbook/") and file.exists():
        source[0] += f"\n## The whole file\n\n```{{literalinclude}} {file.name}\n```\n"


def trim_examples(app, docname, source):
    """Drops the blank line that tells doctest where an example's output ends."""
    source[0] = re.sub(
        r"(```pycon\n(?:(?!```).)*?)\n\n```", r"\1\n```\n", source[0], flags=re.DOTALL
    )


def setup(app):
    app.add_directive("safeops-reference", Reference)
    app.add_transform(LinkNames)
    app.connect("autodoc-process-docstring", append_accuracy)
    app.connect("source-read", append_recipe)
    app.connect("source-read", trim_examples)
    return {"parallel_read_safe": True}

"""Imports go down the list of folders in docs/architecture.md, and no modules form a circle."""

import ast
import graphlib
import pathlib

from absl.testing import absltest

import jaxkern

_ROOT = pathlib.Path(jaxkern.__file__).parent
_LAYERS = (
    *("__main__", "__init__", "ops", "kernel", "api", "fusion", "primitive", "gpu", "cpu"),
    *("schedule", "frontend", "maths", "ir", "jaxprs", "config", "errors", "collector"),
)


def _file_of(name):
    path = _ROOT.parent.joinpath(*name.split("."))
    return next((x for x in (path.with_suffix(".py"), path / "__init__.py") if x.is_file()), None)


def _imports(statements):
    """The package's files that they name."""
    for x in statements:
        if isinstance(x, ast.ImportFrom) and x.module.split(".")[0] == "jaxkern":
            names = (y.name for y in x.names if y.name != "_runtime")
            yield from (_file_of(f"{x.module}.{name}") or _file_of(x.module) for name in names)


def _layer(path):
    return _LAYERS.index(path.relative_to(_ROOT).parts[0].removesuffix(".py"))


class LayersTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.trees = {x: ast.parse(x.read_bytes()) for x in _ROOT.rglob("*.py")}

    def test_imports_go_down(self):
        pairs = [(x, y) for x, tree in self.trees.items() for y in _imports(ast.walk(tree))]
        self.assertGreater(len(pairs), len(self.trees))
        self.assertEmpty([(x, y) for x, y in pairs if _layer(y) < _layer(x)])

    def test_there_is_no_circle(self):
        needs = {x: set(_imports(tree.body)) for x, tree in self.trees.items()}
        self.assertCountEqual(graphlib.TopologicalSorter(needs).static_order(), needs)


if __name__ == "__main__":
    absltest.main()

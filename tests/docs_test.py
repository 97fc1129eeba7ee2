"""The Python in the README and the docs runs, page by page, and their links lead somewhere."""

import importlib.util
import pathlib
import re

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

import jaxkern as jk

ROOT = pathlib.Path(__file__).resolve().parents[1]
PAGES = [
    str(page.relative_to(ROOT)) for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
]


@parameterized.parameters(*PAGES)
class DocsTest(parameterized.TestCase):
    def test_code_runs(self, page):
        names = {"__name__": "page", "jax": jax, "jnp": jnp, "jk": jk}
        for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
            if not all(map(importlib.util.find_spec, re.findall(r"^import (\w+)", block, re.M))):
                self.skipTest("the rest needs the extra jaxkern[libraries]")
            exec(compile(block, page, "exec"), names)

    def test_links_resolve(self, page):
        prose = re.sub(r"```.*?```", "", (ROOT / page).read_text(), flags=re.DOTALL)
        for link, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", prose):
            target = (ROOT / page).parent / link if link else ROOT / page
            self.assertTrue(target.exists(), link)
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                self.assertIn(
                    heading, [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in titles]
                )


if __name__ == "__main__":
    absltest.main()

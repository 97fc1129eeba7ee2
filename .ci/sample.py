"""A pytest plugin for a quick but broad run: `--sample 3/10` keeps the third test of every ten."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--sample", default="1/1", metavar="K/N")


@pytest.hookimpl(trylast=True)  # After the markers have chosen.
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    first, step = map(int, config.getoption("sample").split("/"))
    items[:] = items[first - 1 :: step]

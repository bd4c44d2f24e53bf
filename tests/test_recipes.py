"""The tutorial and each recipe work in an empty folder, and print what their page shows."""

import shutil

import pytest

from tests.support.manual import DOCS, follow, recipes, save_files

RECIPES = recipes()


def test_the_tutorial(tmp_path):
    assert follow((DOCS / "tutorial.md").read_text(), tmp_path)


@pytest.mark.parametrize("heading", [heading for heading in RECIPES if heading != "A job queue"])
def test_a_recipe(heading, tmp_path):
    if "$ curl" in RECIPES[heading] and not shutil.which("curl"):
        pytest.skip("it needs curl")
    assert follow(RECIPES[heading], tmp_path)


def test_the_job_queue_whose_customers_finish_in_any_order(tmp_path):
    done = follow(RECIPES["A job queue"], tmp_path, any_order=True)["python worker.py"]
    assert done.index("report for ada") < done.index("mail for ada")
    assert (tmp_path / "worker.log").read_text().count("ValueError: no such task: fax") == 5


def test_each_file_of_the_recipes_belongs_to_one(tmp_path):
    for text in RECIPES.values():
        save_files(text, tmp_path)
    files = (DOCS / "examples" / "recipes").glob("*.*")
    assert [file.name for file in files if not (tmp_path / file.name).exists()] == []

import pytest

from monai_bundle.manifest import Bundle
from training.recipe import BUILTIN_RECIPE_DIRECTORY, load_any_recipe, load_recipe


@pytest.mark.parametrize("branch_name", Bundle().branches)
def test_load_recipe_shipped_branch_name_trains_that_branch(branch_name):
    assert load_recipe(branch_name).branch == branch_name


@pytest.mark.parametrize("name", sorted(path.stem for path in BUILTIN_RECIPE_DIRECTORY.glob("*.toml")))
def test_recipe_json_round_trip_is_equal(name):
    recipe = load_any_recipe(name)
    assert type(recipe).model_validate_json(recipe.model_dump_json()) == recipe

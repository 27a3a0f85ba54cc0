"""Released names may gain entries, but none may be removed or changed."""

import pytest

from tests.compatibility.contracts import COLLECTORS, read_snapshot


@pytest.mark.parametrize("contract_name", COLLECTORS)
def test_contract_current_code_keeps_every_released_entry(contract_name):
    released_entries = read_snapshot(contract_name)
    assert released_entries
    missing_entries = released_entries - COLLECTORS[contract_name]()
    assert not missing_entries, "Removed or changed:\n" + "\n".join(sorted(missing_entries))

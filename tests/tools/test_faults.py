"""The table of faults keeps up with the code that it plants them in."""

from tests.tools.faults import FAULTS, ROOT


def test_each_fault_has_exactly_one_place():
    places = {
        name: (ROOT / "jaxmask/_src" / fault.file).read_text().count(fault.right)
        for name, fault in FAULTS.items()
    }
    assert places == dict.fromkeys(FAULTS, 1)

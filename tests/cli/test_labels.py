import pytest

from strop.cli.labels import class_names

ALL, GAP = ["ant", "bee", "cat, small", "dog"], ["ant", "", "cat, small", "dog"]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("ant|bee|cat, small|dog||", ALL),
        ("ant||bee||cat, small||dog", ALL),
        ("background|ant|bee|cat, small|dog", ALL),
        ("ant||cat, small|dog|", GAP),
        ("|ant||cat, small|dog", GAP),
        ("ant||cat, small|", ["ant", "", "cat, small", ""]),
        ("0  ant|2  cat, small|3  dog", GAP),
        ("4: dog|1: ant|3: cat, small", GAP),
        ("1. ant|2. bee|3. cat, small|4. dog", ALL),
        ("0,???|1,ant|3,cat, small|4,dog", GAP),
        ('index,mid,name|0,/m/1,ant|2,/m/2,"cat, small"|3,/m/3,dog', GAP),
        ("Name;ID;Checked|ant;0;yes|;;|cat, small;2;no|dog;3;yes", GAP),
        ("20 km/h|30 km/h|50 km/h|60 km/h", ["20 km/h", "30 km/h", "50 km/h", "60 km/h"]),
        ("0|1|2|3", ["0", "1", "2", "3"]),
        ("ant|bee|cat|", []),
        ("0 ant|1 bee|2 cat", []),
        ("pets|ant|bee|cat|dog", []),
    ],
)
def test_four_classes(text, names):
    assert list(class_names(text.split("|"), 4)) == names

import pytest

from collectives.bench.sizes import format_size, parse_size, size_range


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("1e6", 10**6),
        ("1.0E+6", 10**6),
        ("4K", 4096),
        ("4 KiB", 4096),
        ("4kib", 4096),
        ("1MB", 10**6),
        ("1.5M", 3 << 19),
        ("1_024", 1024),
        ("08", 8),
        ("8 B", 8),
        ("3GiB", 3 << 30),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "0", "-4", "1.5", "4:8", "4 KiBs", "1,024", "1.000", "1e99"])
def test_other_text_is_refused_by_name(text):
    with pytest.raises(ValueError, match=repr(text)):
        parse_size(text)


def test_a_refusal_says_what_the_units_mean():
    with pytest.raises(ValueError, match=r"KiB, MiB, GiB are powers of 1024; KB.* powers of 1000"):
        parse_size("lots")


def test_a_range_stops_at_or_under_its_end():
    assert size_range(8, 512, 4) == (8, 32, 128, 512)
    assert size_range(8, 511, 4) == (8, 32, 128)


def test_sizes_print_in_binary_units():
    sizes = [0, 1023, 1024, 1536, 64 << 20]
    assert list(map(format_size, sizes)) == ["0 B", "1023 B", "1 KiB", "1.5 KiB", "64 MiB"]

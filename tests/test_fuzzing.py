import pytest

from tests.fuzzing import PARSERS, fuzz


@pytest.mark.parametrize("parser", PARSERS)
def test_damaged_files_give_a_sound_result_or_a_clear_error(parser, tmp_path):
    accepted, refused = fuzz(parser, tmp_path, range(30 if parser == "weights" else 300))
    assert refused > 10 and (accepted or parser == "weights")

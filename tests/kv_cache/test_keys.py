import os
import subprocess
import sys

from shoal.services.kv_cache.keys import chain, landmarks, overlaps, root_digest

PRINT_A_KEY = (
    "from shoal.services.kv_cache.keys import *;"
    "print(chain(root_digest({'tenant': 'a', 'salt': 'b'}), range(40), 16)[-1].hex())"
)


def test_keys_are_the_same_in_every_process():
    printed = {
        subprocess.check_output(
            [sys.executable, "-P", "-c", PRINT_A_KEY], env=os.environ | {"PYTHONHASHSEED": seed}
        ).strip()
        for seed in "12"
    }
    ours = chain(root_digest({"tenant": "a", "salt": "b"}), range(40), 16)[-1]
    assert printed == {ours.hex().encode()}
    assert ours.hex() == "3b6751518ce78f3459c50c746a61663e751874de1a3adf7297bb86f31531fb97"


def test_fields_do_not_run_together():
    scopes = [
        {"tenant": "ab", "salt": "c"},
        {"tenant": "a", "salt": "bc"},
        {"group": "a", "salt": "bc"},
        {"tenant": "asaltbc", "salt": ""},
    ]
    assert len({root_digest(scope) for scope in scopes}) == 4


def test_a_key_depends_on_every_token_before_it_and_on_none_after():
    tokens = list(range(50))
    keys, changed = chain(b"", tokens, 16), chain(b"", [*tokens[:20], 999, *tokens[21:]], 16)
    assert [a == b for a, b in zip(keys, changed, strict=True)] == [True, False, False]


def test_a_few_landmarks_find_any_large_overlap_to_within_a_fifth():
    digests = chain(b"", range(32768), 16)
    marks = landmarks(digests, 16)
    assert len(marks) < 25
    for held in range(len(digests) // 4, len(digests) + 1):
        holders = [{("p", "f")} if tokens <= 16 * held else set() for tokens in marks]
        assert 0.8 * 16 * held <= overlaps(marks, holders)["f"]["p"] <= 16 * held

import json

PEER = ("--peer-device", "cpu")
EXACT = "--peer-device cpu --peer-share 0.25 --peer-vram 1G --peer-return rows --peer-wire fp32 --peer-route host"


def test_run_prints_the_share_and_the_same_answer(headrace, model):
    command = ("run", model, "-p", "hi", "--temperature", 0, "--max-tokens", 6)
    result = headrace(*command, *EXACT.split(), "--timing")
    assert result.stdout == headrace(*command).stdout
    assert all(part in result.stderr for part in ("share 0.25 (as asked)", "peer: experts", "wait for the peer"))


def test_compare_gives_the_peer_to_one_side(headrace, model, tokens, tmp_path):
    command = ("compare", model, "--tokens", tokens, "--scratch", tmp_path, "--json", "--reference", "--path prompt")
    alike, exact, sums = (
        headrace(*command, "--candidate", flags).stdout for flags in ("", EXACT, "--peer-device cpu --peer-share auto")
    )
    assert exact == alike != sums


def test_plan_covers_the_peer(headrace, model):
    assert json.loads(headrace("plan", model, *PEER, "--json").stdout)["peer"]["share"] == 0.5


def test_a_share_must_be_a_number_or_auto(headrace, model):
    assert "neither auto nor a number" in headrace("plan", model, *PEER, "--peer-share", "half", status=2).stderr


def test_a_layer_split_on_every_path(headrace, model, tokens, tmp_path):
    command = ("run", model, "-p", "hi", "--temperature", 0, "--max-tokens", 6)
    result = headrace(*command, "--layer-split", "auto", "--timing")
    assert result.stdout == headrace(*command).stdout
    assert all(
        part in result.stderr for part in ("layers 0 to 0:", "front compute: experts", "wait for the other card")
    )
    assert json.loads(headrace("plan", model, "--layer-split", 1, "--json").stdout)["peer"]["layers"] == 1
    assert "neither auto nor a number" in headrace("plan", model, "--layer-split", "half", status=2).stderr
    command = ("compare", model, "--tokens", tokens, "--scratch", tmp_path, "--json", "--reference", "--path prompt")
    assert json.loads(headrace(*command, "--candidate", "--layer-split 1").stdout)["kl_max"] == 0

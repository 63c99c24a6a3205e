"""`--api-key` takes several keys, leaves MODEL alone, and no error shows a key."""

import pytest

from minidsv4 import cli


@pytest.mark.parametrize(
    ("line", "model", "keys"),
    [
        ("--api-key a b", None, ["a", "b"]),
        ("--api-key k org/model", "org/model", ["k"]),
        ("--api-key a b . --port 1", ".", ["a", "b"]),
        ("--api-key k minidsv4-stories", "minidsv4-stories", ["k"]),
        ("--api-key a/b", None, ["a/b"]),
        ("--api-key=k name", "name", ["k"]),
        ("org/model --api-key a b/c", "org/model", ["a", "b/c"]),
        ("--api-key old org/model --api-key new", "org/model", ["new"]),
        ("org/model", "org/model", ["from environment"]),
    ],
)
def test_keys_and_model_are_told_apart(line, model, keys, monkeypatch):
    monkeypatch.setenv("MINIDSV4_API_KEY", "from environment")
    args = cli.build_parser([]).parse_args(["serve", *line.split()])
    cli.separate_keys_from_model(args)
    assert (args.model, args.api_key) == (model, keys)


@pytest.mark.parametrize(
    "line",
    [
        "serve org/model --api-key=secret1 secret2",
        "serve --api-key secret1 -secret2",
        "serve --api-key secret1 /secret2+=",
        "serve org/model --api_key secret1",
        "serve --a=secret1",
        "--api-key secret1 serve",
        "plan --api-key=secret1",
        "chat --api-key secret1 secret2",
        "chat --api-key secret1\nsecret2",
    ],
)
def test_no_error_shows_a_key(line, capsys):
    with pytest.raises(SystemExit) as ending:
        cli.main(line.split(" "))
    shown = capsys.readouterr().err + str(ending.value)
    assert "error" in shown
    assert "secret" not in shown

"""Whatever the front end and the ranks tell each other arrives as it was sent."""

import json
import math

import msgspec
import pytest

from minidsv4 import Logprobs, SamplingParams, StartupError
from minidsv4.configs.options import EngineOptions
from minidsv4.engine.outputs import Limits, Output
from minidsv4.server import ipc

AWKWARD_TEXT = "lone \ud800 and \udfff, é 🐈, a literal \\ud800, a \0 and a \n"


def over_socket(message, decoder):
    frame = ipc.encode_frame(message)
    payload = frame[ipc.LENGTH_PREFIX.size :]
    assert ipc.LENGTH_PREFIX.unpack_from(frame) == (len(payload),)
    return decoder.decode(payload)


def to_other_rank(command):
    """Over the socket, and then as `broadcast_message` encodes it."""
    payload = msgspec.msgpack.encode([over_socket(command, ipc.COMMAND_DECODER)])
    (received,) = msgspec.msgpack.decode(payload, type=list[ipc.Command])
    return received


@pytest.mark.parametrize(
    "params",
    [
        SamplingParams(),
        *[SamplingParams(seed=seed) for seed in (0, -1, 2**64, -(10**40))],
        SamplingParams(logit_bias={0: -100, 511: 0.1 + 0.2}, max_tokens=None, stop="é", n=3),
        # Validation refuses these strings, but the transport does not rely on that.
        SamplingParams().model_copy(update={"stop": [AWKWARD_TEXT], "grammar": AWKWARD_TEXT}),
    ],
)
def test_sampling_params_reach_every_rank(params):
    received = to_other_rank(ipc.AddRequests.create(7, [[1, 2], [3]], params, caller=7))
    assert (received.first_request_id, received.prompts) == (7, [[1, 2], [3]])
    assert dict(received.sampling_params()) == dict(params)


@pytest.mark.parametrize("command", [ipc.AbortRequests([1, 2]), ipc.Shutdown()])
def test_the_other_commands_reach_every_rank(command):
    assert to_other_rank(command) == command


def test_a_report_keeps_infinities_nans_and_error_texts():
    scores = [Logprobs(-0.1 - 0.2, [(5, -math.inf)]), Logprobs(math.nan, [(6, math.nan)])]
    outputs = [
        Output(1, 16, tokens=[5, 6], logprobs=scores, prompt_logprobs=scores[:1]),
        Output(2, 0, finish_reason="stop", error=AWKWARD_TEXT),
    ]
    stats = ipc.EngineStats(num_running=2, steps=9)
    report = over_socket(ipc.StepReport.create(outputs, stats), ipc.REPORT_DECODER)
    assert report.stats == stats
    assert repr(report.outputs()) == repr(outputs)  # NaN does not equal itself.


def test_start_up_reports_the_limits_or_the_cause():
    ready = ipc.EngineReady(Limits(vocab_size=512, max_model_len=4096))
    assert over_socket(ready, ipc.STARTUP_DECODER) == ready
    failed = ipc.StartupFailed.create(StartupError(AWKWARD_TEXT))
    error = over_socket(failed, ipc.STARTUP_DECODER).error()
    assert isinstance(error, StartupError)
    assert str(error) == AWKWARD_TEXT


def test_options_keep_a_path_that_is_not_utf8():
    options = EngineOptions(model="/models/caf\udce9", max_model_len=64)
    assert EngineOptions.model_validate(json.loads(ipc.to_ascii_json(options))) == options


def test_a_message_of_the_wrong_type_is_refused():
    with pytest.raises(msgspec.ValidationError):
        over_socket(ipc.EngineReady(Limits(512, 4096)), ipc.COMMAND_DECODER)


def test_seeds_that_differ_only_beyond_64_bits_give_different_answers(server, plain):
    answers = set()
    for seed in (1, 2**64 + 1, -1):
        fields = {"seed": seed, "temperature": 1, "max_tokens": 8, "logit_bias": {100: 2.0}}
        (choice,) = server.complete(prompt=[5, 6], return_token_ids=True, **fields)["choices"]
        (expected,) = plain.generate([5, 6], SamplingParams(**fields))
        assert choice["token_ids"] == expected.token_ids
        answers.add(tuple(expected.token_ids))
    assert len(answers) == 3

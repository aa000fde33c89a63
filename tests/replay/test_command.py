"""`stopwhen replay`, and the files that it reads."""

import json
import math
import subprocess
import sys
import tracemalloc

import pytest

import stopwhen as sw
from stopwhen import _command
from stopwhen.testing import replay_all
from support import needs

POLICY = "MaxMessageTermination(2)"


def run_of(*replies):
    usage = {"prompt_tokens": 60, "completion_tokens": 40}
    said = [{"role": "assistant", "content": reply, "usage": usage} for reply in replies]
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüß dich"}, *said]


RUNS = [{"id": 1, "messages": run_of("a", "b", "c")}, run_of(), run_of("a", "b")]
LINES = "".join(json.dumps(run, ensure_ascii=False) + "\n" for run in RUNS)


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_command, "_SECONDS_BETWEEN_REPORTS", math.inf)  # or a slow replay adds a line of progress

    def run(*arguments, **files):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        status = _command.main(["replay", *arguments, *files])
        return status, *capsys.readouterr()

    return run


@needs("genai_prices")
def test_the_table(command):
    status, out, err = command(POLICY, "--model", "gpt-4o", runs=LINES)
    reason = "Maximum number of messages 2 reached, current message count: 2"
    assert [line.split(None, 6) for line in out.splitlines()[:4]] == [
        ["run", "messages", "kept", "saved", "tokens", "dollars", "reason"],
        ["runs:1", "5", "3", "2", "200", "$0.0011", reason],
        ["runs:2", "2", "2", "0", "0", "$0.00", "not stopped"],
        ["runs:3", "4", "3", "1", "100", "$0.00055", reason],
    ]
    assert out.splitlines()[-1] == "Stopped 2 of 3 runs. Saved 3 of 11 messages, 300 tokens and $0.00165."
    assert (status, err) == (0, "")


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.rstrip(),
        "\ufeff\n\n" + LINES.replace("\n", "\r\n \r\n"),
        LINES.replace("\n", "\r"),
        LINES.encode("utf-16"),
        json.dumps(RUNS),
        json.dumps(RUNS, indent=2),
        "[\n" + LINES.strip().replace("\n", ",\n") + "\n]",
        "\n".join(json.dumps(run, indent=1) for run in RUNS),
    ],
    ids=["lines", "no last newline", "bom and blanks", "cr", "utf-16", "list", "indented", "a run a line", "several"],
)
def test_every_way_to_save_them_gives_one_json_document_with_the_same_results(command, content):
    status, out, _ = command(POLICY, "--json", runs=content)
    document = json.loads(out)
    assert [(run["index"], run["tokens_saved"]) for run in document["runs"]] == [(2, 200), (None, 0), (2, 100)]
    assert (status, document["total"]["messages_saved"], document["total"]["unpriced"]) == (0, 3, 2)
    assert [result.index for result in replay_all(sw.parse_policy(POLICY), content)] == [2, None, 2]


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (b'{"messages": [{"role": "us', "it is not valid JSON at line {}, column 24"),
        (b'[{"role": "user", "content": "caf\xe9"}]', "it is not UTF-8 at line {}"),
        (b'[{"role": "user", "content": "a"}, 5]', "line {}: messages[1] is no message"),
        (b'[{"type": "TextMessage"}]', "line {}: messages[0] is not a valid TextMessage"),
    ],
)
def test_a_bad_line_is_named_and_the_others_are_read(command, bad, problem, first):
    content = bad + b"\n" + LINES.encode() if first else LINES.encode() + bad
    status, out, err = command(POLICY, "--json", runs=content)
    assert err.startswith(f"stopwhen: runs: {problem.format(1 if first else 4)}") and err.count("\n") == 1
    assert (status, json.loads(out)["total"]["runs"], len(json.loads(out)["errors"])) == (1, 3, 1)


def test_a_bad_file_is_named_and_the_others_are_read(command):
    status, out, err = command(POLICY, "missing", ".", empty=" \n", other='{"log": 1}', good=LINES)
    assert [line.split(": ")[1] for line in err.splitlines()] == ["missing", ".", "empty", "other"]
    assert status == 1 and "Stopped 2 of 3 runs" in out


def test_a_bad_policy(command):
    assert command("MaxMesageTermination(2)", runs=LINES) == (
        2,
        "",
        "stopwhen: Bad policy at column 1: unknown condition 'MaxMesageTermination'. "
        "Did you mean 'MaxMessageTermination'? A class of your own must be in `allow`.\n",
    )


class Echo(sw.TerminationCondition):
    def check(self, messages):
        return None if messages[-1].source == "user" else messages[-1].content


def test_a_models_text_stays_text_on_the_terminal(command):
    _, out, _ = command("Echo()", "--allow", f"{__name__}:Echo", runs=json.dumps(run_of("a\n\x1b[2Jb\ud800")))
    assert out.splitlines()[1].endswith(r"a\n\x1b[2Jb" + "\ufffd")


@pytest.mark.filterwarnings("always")
def test_a_limit_that_sees_no_usage_says_so_once(command):
    bare = json.dumps([{"role": "assistant", "content": "a"}]) + "\n"
    _, _, err = command("TokenUsageTermination(5)", runs=bare * 3)
    assert err.count("warning: A run has no token usage") == 1


def test_progress_goes_to_stderr(command, monkeypatch):
    monkeypatch.setattr(_command, "_SECONDS_BETWEEN_REPORTS", -1)
    _, out, err = command(POLICY, "--json", runs=LINES)
    assert json.loads(out) and err.splitlines()[-1] == "stopwhen: 3 runs so far, now in runs"


def test_memory_is_that_of_one_run(tmp_path):
    (tmp_path / "runs").write_text((json.dumps(run_of("x" * 100_000)) + "\n") * 100)
    tracemalloc.start()
    try:
        assert sum(1 for _ in replay_all(sw.parse_policy(POLICY), tmp_path / "runs")) == 100
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


def test_it_runs_as_a_module_and_reads_standard_input():
    arguments = [sys.executable, "-m", "stopwhen", "replay", POLICY, "-"]
    done = subprocess.run(arguments, input=LINES.encode(), capture_output=True, check=True)
    assert b"Stopped 2 of 3 runs" in done.stdout


def test_a_saving_that_the_record_does_not_give_is_not_zero(command):
    bare = [{key: entry[key] for key in ("role", "content")} for entry in run_of("a", "b")]
    _, out, _ = command(POLICY, runs=json.dumps(bare))
    assert out.splitlines()[1].split()[:6] == ["runs", "4", "3", "1", "?", "?"]
    assert out.splitlines()[3:] == [
        "Stopped 1 of 1 run. Saved 1 of 4 messages, ? tokens and ? dollars.",
        "The tokens and dollars leave out 1 run with no recorded usage.",
    ]
    _, out, _ = command("MaxMessageTermination(3)", runs=json.dumps(bare))
    assert out.splitlines()[-1] == "Stopped 1 of 1 run. Saved 0 of 4 messages, 0 tokens and $0.00."


@pytest.mark.parametrize("has_prices", [True, False])
def test_unknown_prices_give_no_total_and_a_way_to_one(command, monkeypatch, has_prices):
    monkeypatch.setattr(_command, "has_genai_prices", lambda: has_prices)
    total, hint = command(POLICY, runs=LINES)[1].splitlines()[-2:]
    assert total.endswith("300 tokens and ? dollars.") and hint.startswith("The dollars leave out 2 runs")
    assert "--model" in hint and ("`cost` extra" in hint) != has_prices


class Broken(sw.TerminationCondition):
    def check(self, messages):
        raise KeyError("x")


def test_a_condition_that_raises_is_blamed(command):
    status, _, err = command("Broken()", "--allow", f"{__name__}:Broken", runs=LINES)
    assert (status, err.splitlines()[0]) == (1, "stopwhen: runs: line 1: the policy raised KeyError: 'x'")


def test_an_option_may_stand_between_files(command):
    assert "Stopped 4 of 6 runs" in command(POLICY, "runs", "--plain-team", runs=LINES)[1]
    with pytest.raises(SystemExit, match="2"):
        command(POLICY, "runs", "--plane", runs=LINES)


def test_a_file_that_is_cut_off(command):
    _, out, err = command(POLICY, runs='[{"role": "us')
    assert err.endswith("column 11: Unterminated string.\n") and out.endswith("1 file or run could not be replayed.\n")


def test_replay_all_reads_several_paths(tmp_path):
    for name, content in {"a": LINES, "b": json.dumps(run_of("a")), "c": "{"}.items():
        (tmp_path / name).write_text(content, encoding="utf-8")
    results = replay_all(sw.parse_policy(POLICY), (tmp_path / name for name in "abc"))
    assert [next(results).messages for _ in range(4)] == [5, 2, 4, 3]
    with pytest.raises(ValueError, match="c: messages is not valid JSON"):
        next(results)

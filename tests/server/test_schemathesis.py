"""Requests generated from the server's own OpenAPI document get no 5xx."""

import subprocess
import sys

from serving import serve


def test_no_generated_request_is_a_server_error(tmp_path):
    with serve("--max-model-len", 96, "--speculative", "off") as server:
        command = [
            sys.executable,
            "-m",
            "schemathesis.cli",
            "run",
            f"{server.url}/openapi.json",
            "--seed=1",
        ]
        options = [
            "--checks=not_a_server_error",
            "--phases=fuzzing",
            "--max-examples=25",
            "--suppress-health-check=all",
        ]
        done = subprocess.run(command + options, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "Unresolvable" not in done.stdout
        assert (
            server.metric("requests_finished_total") > 0
            and "Traceback" not in server.log.read_text()
        )

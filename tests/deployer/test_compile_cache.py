"""Fine-tunes on one machine reach vLLM under one path, which is part of its compile cache's key."""

from pathlib import Path

import psutil
import pytest

from modelyard.runtimes.compile_cache import takes_relative_path


async def test_two_fine_tunes_get_one_path_that_leads_each_to_its_own_files(installation):
    paths, folders = set(), []
    async with installation.services("deployer"):
        for name in ("a", "b"):
            await installation.serve(name)
            [start] = installation.orders.starts(name)
            paths.add(path := start["arguments"][start["arguments"].index("--model") + 1])
            folders.append(Path(psutil.Process(start["pid"]).cwd(), path).resolve())
    assert len(paths) == 1
    assert sorted(folders) == sorted(copy.resolve() for copy in installation.settings.home.glob("cache/*/*/files"))


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (None, True),
        ("/opt/bin/vllm serve --enforce-eager", True),
        ("env A=1 python3.12 -m vllm.entrypoints.cli.main serve", True),
        ("docker run --network=host vllm/vllm-openai vllm serve", False),
        ("/opt/start-vllm.sh", False),
    ],
)
def test_a_wrapper_gets_the_artifacts_own_folder(command, expected):
    assert takes_relative_path(command) == expected

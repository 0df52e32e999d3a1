import os
import random
import shutil
import sys
from pathlib import Path

import pytest

from support.cluster import Cluster
from support.network import Network


class Questions:
    """Sampled requests with prompts of several blocks, and what one uncached worker answers."""

    def __init__(self, alone):
        self._prompts = [random.Random(number).choices(range(100, 40000), k=300) for number in range(4)]
        self.answers = [self.ask(alone, number) for number in range(4)]

    def ask(self, cluster, number):
        """The text, and every token's log-probability."""
        fields = dict(max_tokens=32, temperature=0.9, seed=number, ignore_eos=True, logprobs=1)
        (choice,) = cluster.complete(self._prompts[number], **fields)["choices"]
        assert len(choice["logprobs"]["token_logprobs"]) == fields["max_tokens"]
        return choice


@pytest.fixture(scope="session")
def questions(tiny_model):
    with Cluster(tiny_model, 0, 0, 1, ["--no-prefix-caching", "--threads", 1]) as alone:
        return Questions(alone)


@pytest.fixture
def network(tmp_path_factory):
    with Network(tmp_path_factory.mktemp("network")) as network:
        yield network


@pytest.fixture(scope="session")
def program():
    """Finds a program that .ci/tools or the dev extra installs, or that is on the PATH."""
    path = os.pathsep.join([f"{sys.prefix}/tools/bin", str(Path(sys.executable).parent), os.environ["PATH"]])

    def find(name):
        return shutil.which(name, path=path) or (pytest.fail if os.getenv("CI") else pytest.skip)(
            f"needs {name}, which .ci/tools installs"
        )

    return find

import json
import re

from hypothesis import given
from hypothesis import strategies as st

from modelyard.domain.submissions.ids import is_valid_id, resource_name, submission_id, version_of

repos = st.from_regex(r"[A-Za-z0-9][\w.-]{0,40}/[A-Za-z0-9][\w.-]{0,60}", fullmatch=True)
versions = st.integers(1, 10**6)
ids = st.from_regex(r"[a-z0-9_-]{1,64}", fullmatch=True)


def test_short_and_long_names():
    assert submission_id("zai-org/GLM-5", 2) == "zai-org-glm-5_v2"
    assert submission_id("meta-llama/Llama-3.2-1B-Instruct", 2) == "meta-llama-llama-3-2-1b_53640_v2"
    assert submission_id("/data/runs/7/checkpoint-500", 1) == "local-checkpoint-500_v1"


def test_ids_are_those_of_the_old_system(outside_data):
    cases = json.loads((outside_data / "submission-ids.json").read_text())
    assert [submission_id(case["model_repo"], case["version"]) for case in cases] == [
        case["submission_id"] for case in cases
    ]


@given(repos, versions)
def test_an_id_is_valid_fits_and_gives_its_version_back(repo, version):
    made = submission_id(repo, version)
    assert is_valid_id(made)
    assert len(made) <= 32
    assert version_of(made, repo) == version


def test_an_id_of_another_form_is_no_version():
    assert version_of("my-own-name_v7", "owner/model") is None


@given(ids)
def test_derived_names_are_dns_labels_that_do_not_collide(some_id):
    alike = {some_id, some_id.replace("_", "-"), some_id.replace("-", "_"), some_id[:-1] + "0", some_id[:-1] + "1"}
    names = {resource_name(one) for one in alike}
    assert len(names) == len(alike)
    assert all(re.fullmatch(r"[a-z][-a-z0-9]{0,31}[a-z0-9]", name) for name in names)

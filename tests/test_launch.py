"""Tests of the launchers without a cluster, using dry runs, mock commands and schemas."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import tomllib
from functools import partial
from pathlib import Path

import jsonschema
import pytest
import yaml

LAUNCH_DIRECTORY = Path(__file__).parent.parent / "launch"
SPECIAL_CHARACTER_COMMAND = [
    "spot",
    "train",
    "--workdir=gs://fake/a b",
    "it's",
    '"$(touch hit)"',
    "`touch hit`; #",
    "é\n",
    "",
]
CACHE_DIRECTORY = "gs://fake/compiled"
LAUNCHER_ARGUMENTS = {
    "local": ["2"],
    "tpu_pod": ["pod", "zone"],
    "slurm": ["2", "4"],
    "kubernetes": ["job", "image", "3", "4"],
}


@pytest.fixture
def launch(tmp_path):
    """Runs a launcher with mocks of the cluster commands and `spot`, which log their arguments."""
    (tmp_path / "bin").mkdir()
    log_statement = "print(json.dumps(sys.argv[1:]), file=open(os.path.basename(sys.argv[0]), 'a'))"
    for name in ("gcloud", "sbatch", "srun", "kubectl", "spot"):
        (tmp_path / "bin" / name).write_text(
            f"#!{sys.executable}\nimport json, os, sys\n{log_statement}"
        )
        (tmp_path / "bin" / name).chmod(0o755)
    path = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "SPOT_DATA_DIR": "gs://fake/my data", "JAX_PLATFORMS": "cpu"}
    env["JAX_COMPILATION_CACHE_DIR"] = CACHE_DIRECTORY

    def run_launcher(name, *arguments, **variables):
        program = "sh" if name == "sh" else LAUNCH_DIRECTORY / f"{name}.sh"
        return subprocess.run(
            [program, *arguments], cwd=tmp_path, env=env | variables, capture_output=True, text=True
        )

    return run_launcher


def read_calls(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_scripts_pass_shellcheck():
    shellcheck = Path(sys.executable).with_name("shellcheck")
    result = subprocess.run(
        [shellcheck, *LAUNCH_DIRECTORY.glob("*.sh")],
        cwd=LAUNCH_DIRECTORY.parent,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("name", LAUNCHER_ARGUMENTS)
def test_dry_run_prints_command_without_running_it(launch, tmp_path, name):
    dry_run = launch(name, "--dry-run", *LAUNCHER_ARGUMENTS[name], "spot", "doctor")
    assert dry_run.returncode == 0, dry_run.stderr
    assert "doctor" in dry_run.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["bin"]


@pytest.mark.parametrize("name", LAUNCHER_ARGUMENTS)
def test_invalid_arguments_are_rejected(launch, tmp_path, name):
    assert f"launch/{name}.sh [--dry-run]" in launch(name, *LAUNCHER_ARGUMENTS[name]).stderr
    result = launch(name, "x[$(touch hit)]", *LAUNCHER_ARGUMENTS[name][1:], "spot")
    assert result.returncode == 2
    assert "is not a" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["bin"]


def test_slurm_passes_command_verbatim(launch, tmp_path):
    launch("slurm", "2", "4", *SPECIAL_CHARACTER_COMMAND)
    (sbatch_arguments,) = read_calls(tmp_path / "sbatch")
    assert {"--nodes=2", "--gpus-per-node=4", "--requeue", "--mem=0"} <= set(sbatch_arguments)
    assert (
        shlex.split(launch("slurm", "--dry-run", "2", "4", *SPECIAL_CHARACTER_COMMAND).stdout)[1:]
        == sbatch_arguments
    )
    launch("sh", "-c", sbatch_arguments[-1].removeprefix("--wrap="))
    assert read_calls(tmp_path / "srun")[0][2:] == [
        "JAX_LOCAL_DEVICE_IDS=0,1,2,3",
        *SPECIAL_CHARACTER_COMMAND,
    ]


def test_slurm_respects_explicit_memory_request(launch):
    dry_run = launch("slurm", "--dry-run", "2", "4", "spot", SBATCH_MEM_PER_NODE="64G")
    assert "--exclusive" in dry_run.stdout
    assert "--mem" not in dry_run.stdout


def test_slurm_batch_shell_waits_for_tasks_after_sigterm(launch, tmp_path):
    launch("slurm", "2", "4", "spot")
    (tmp_path / "bin/srun").write_text("#!/bin/sh\nkill -TERM $PPID; sleep 0.2; exit 7")
    assert (
        launch("sh", "-c", read_calls(tmp_path / "sbatch")[0][-1][len("--wrap=") :]).returncode == 7
    )


# Like pip on an externally managed Python, it installs only with --target. Its uv logs each call.
MOCK_PYTHON = r"""#!/bin/sh
while [ $# -gt 0 ] && [ "$1" != --target ]; do shift; done
[ $# -gt 0 ] || { echo "error: externally-managed-environment" >&2; exit 1; }
mkdir -p "$2/bin"
printf '#!/bin/sh\necho "$*" >>uv.log\n' >"$2/bin/uv"
chmod +x "$2/bin/uv"
"""


@pytest.fixture
def launch_tpu(launch, tmp_path):
    """Runs `tpu_pod.sh`, and returns a function per ssh command that executes it locally."""
    (tmp_path / "home").mkdir()
    (tmp_path / "home/python3").write_text(MOCK_PYTHON)
    (tmp_path / "home/python3").chmod(0o755)
    shutil.copy(LAUNCH_DIRECTORY / "tpu_host.sh", tmp_path)
    (tmp_path / ".python-version").write_text("3.99\n")
    with tarfile.open(tmp_path / "spot_jax.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / ".python-version", ".python-version")

    def get_ssh_commands(*arguments):
        (tmp_path / "gcloud").write_text("")
        assert launch("tpu_pod", "pod", "zone", *arguments).returncode == 0
        gcloud_calls = read_calls(tmp_path / "gcloud")
        assert all({"--zone=zone", "--worker=all"} <= set(call) for call in gcloud_calls)
        lines = [call[-1].removeprefix("--command=") for call in gcloud_calls if call[3] == "ssh"]
        return [partial(launch, "sh", "-c", f"PATH=$PWD/home:$PATH {line}") for line in lines]

    return get_ssh_commands


def test_tpu_host_runs_command_verbatim_and_only_once(launch_tpu, tmp_path):
    start, follow = launch_tpu(*SPECIAL_CHARACTER_COMMAND)
    assert [step().returncode for step in (start, start, follow, start, follow)] == [0] * 5
    assert read_calls(tmp_path / "spot") == [SPECIAL_CHARACTER_COMMAND[1:]]


def test_tpu_host_installs_python_version_of_checkout_under_pep_668(launch_tpu, launch, tmp_path):
    assert [step().returncode for step in launch_tpu("spot")] == [0, 0]
    assert "--python 3.99 spot_venv" in (tmp_path / "uv.log").read_text()
    assert ".python-version" in launch("tpu_pod", "--dry-run", "pod", "zone", "spot").stdout


def test_tpu_pod_forwards_cache_directory(launch):
    dry_run = launch("tpu_pod", "--dry-run", "pod", "zone", "spot")
    assert f"JAX_COMPILATION_CACHE_DIR={CACHE_DIRECTORY}" in dry_run.stdout


def test_tpu_job_outlives_ssh_session_until_stopped(launch_tpu, tmp_path):
    script = "trap 'echo saved; exit 143' TERM; touch up; for _ in $(seq 600); do sleep 0.1; done"
    start, _ = launch_tpu("sh", "-c", script)
    assert start().returncode == 0
    assert "a job is running here" in launch_tpu("spot")[0]().stderr
    while not (tmp_path / "up").exists():
        assert not (tmp_path / "spot_job/status").exists()
    assert launch_tpu("--stop")[0]().returncode == 0
    attached = launch_tpu("--attach")[0]()
    assert (attached.stdout, attached.returncode) == ("saved\n", 143)


def to_strict_schema(schema):
    """`schema`, but rejecting unknown fields, as the API server's strict validation does."""
    if not isinstance(schema, dict):
        return schema
    strict_schema = {key: to_strict_schema(value) for key, value in schema.items()}
    return (
        {"additionalProperties": False} | strict_schema if "properties" in schema else strict_schema
    )


def build_schema(structure):
    """The JSON schema of a nested structure of types and constants. Every field is required."""
    if isinstance(structure, list):
        return {
            "type": "array",
            "minItems": 1,
            "items": {"anyOf": list(map(build_schema, structure))},
        }
    if isinstance(structure, dict):
        fields = {key: build_schema(value) for key, value in structure.items()}
        return {"type": "object", "required": list(structure), "properties": fields} | {
            "additionalProperties": False
        }
    types = {str: "string", int: "integer", bool: "boolean"}
    return {"type": types[structure]} if structure in types else {"const": structure}


CONTAINER = {
    "name": str,
    "image": str,
    "command": [str],
    "env": [
        {"name": str, "value": str},
        {"name": str, "valueFrom": {"fieldRef": {"fieldPath": str}}},
    ],
    "resources": {"limits": {"nvidia.com/gpu": int}},
    "volumeMounts": [{"name": str, "mountPath": str}],
}
POD = {
    "restartPolicy": "Never",
    "shareProcessNamespace": True,
    "serviceAccountName": str,
    "terminationGracePeriodSeconds": int,
    "containers": [CONTAINER],
    "volumes": [{"name": str, "emptyDir": {"medium": "Memory"}}],
}
JOB = {"completionMode": "Indexed", "completions": int, "parallelism": int, "backoffLimit": int}
FATAL_EXIT_CODES = {"containerName": "spot", "operator": "In", "values": [1, 2]}
JOB["podFailurePolicy"] = {"rules": [{"action": "FailJob", "onExitCodes": FATAL_EXIT_CODES}]}
NO_RESTART_RULE = {"name": str, "action": "FailJobSet", "onJobFailureReasons": ["PodFailurePolicy"]}
JOBSET = {
    "apiVersion": "jobset.x-k8s.io/v1alpha2",
    "kind": "JobSet",
    "metadata": {"name": str},
    "spec": {
        "failurePolicy": {"maxRestarts": int, "rules": [NO_RESTART_RULE]},
        "network": {"enableDNSHostnames": bool, "publishNotReadyAddresses": bool},
        "replicatedJobs": [
            {"name": str, "replicas": int, "template": {"spec": JOB | {"template": {"spec": POD}}}}
        ],
    },
}


@pytest.fixture
def manifest(launch):
    return yaml.safe_load(
        launch("kubernetes", "--dry-run", "no", "1", "3", "4", *SPECIAL_CHARACTER_COMMAND).stdout
    )


def test_jobset_matches_schema_and_sets_process_variables(manifest):
    jsonschema.validate(manifest, build_schema(JOBSET))
    (replicated_job,) = manifest["spec"]["replicatedJobs"]
    job = replicated_job["template"]["spec"]
    (container,) = job["template"]["spec"]["containers"]
    env = {variable["name"]: variable.get("value") for variable in container["env"]}
    assert job["completions"] == job["parallelism"] == int(env["SPOT_NUM_PROCESSES"]) == 3
    assert env["JAX_COORDINATOR_ADDRESS"].startswith(f"no-{replicated_job['name']}-0-0.no:")
    assert container["command"] == [
        argument.replace("$", "$$") for argument in SPECIAL_CHARACTER_COMMAND
    ]
    assert env["JAX_COMPILATION_CACHE_DIR"] == CACHE_DIRECTORY
    assert (env["SPOT_DATA_DIR"], env["SPOT_JOIN_SECONDS"]) == ("gs://fake/my data", "1800")


@pytest.mark.parametrize(
    ("command", "is_accepted"),
    [
        ("spot train --config=cub", False),
        ("python -m spot_jax.main --config=cub", False),
        ("spot reproduce --table=1", False),
        ("spot sweep --workdir /runs/cub", False),
        ("spot train --workdir=gs://fake/cub --workdir=cub", False),
        ("sh -c 'spot doctor && spot train --workdir=cub'", False),
        ("spot train --workdir gs://fake/cub", True),
        ("""sh -c 'spot train --workdir="gs://fake/cub"'""", True),
        ("spot doctor --workdir=/tmp", True),
    ],
)
def test_kubernetes_rejects_ephemeral_workdir(launch, tmp_path, command, is_accepted):
    result = launch("kubernetes", *LAUNCHER_ARGUMENTS["kubernetes"], *shlex.split(command))
    assert result.returncode == (0 if is_accepted else 2)
    assert (tmp_path / "kubectl").exists() == is_accepted
    assert ("Give --workdir=gs://" in result.stderr) != is_accepted


@pytest.mark.skipif("SPOT_JOBSET_CRD" not in os.environ, reason="needs JobSet's definition")
def test_jobset_matches_published_crd(manifest):
    definition = yaml.safe_load(Path(os.environ["SPOT_JOBSET_CRD"]).read_text())
    (version,) = (entry for entry in definition["spec"]["versions"] if entry["name"] == "v1alpha2")
    schema = to_strict_schema(version["schema"]["openAPIV3Schema"])
    jsonschema.validate(manifest, schema, jsonschema.Draft4Validator)


def test_dockerfile_copies_only_existing_files():
    lines = (LAUNCH_DIRECTORY / "Dockerfile").read_text().splitlines()
    sources = [name for line in lines if line.startswith("COPY") for name in line.split()[1:-1]]
    assert {"pyproject.toml", "spot_jax", "configs"} <= set(sources)
    assert all((LAUNCH_DIRECTORY.parent / name).exists() for name in sources)


def test_dockerfile_matches_python_version_file():
    version = (LAUNCH_DIRECTORY.parent / ".python-version").read_text().strip()
    assert f"FROM python:{version}-slim" in (LAUNCH_DIRECTORY / "Dockerfile").read_text()


def test_cuda_12_and_13_extras_exist():
    project = tomllib.loads((LAUNCH_DIRECTORY.parent / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    assert (extras["cuda"], extras["cuda13"]) == (["jax[cuda12]"], ["jax[cuda13]"])


def test_pyproject_lists_every_package():
    root = LAUNCH_DIRECTORY.parent
    declared_packages = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"][
        "packages"
    ]
    source_packages = {
        ".".join(path.parent.relative_to(root).parts) for path in root.glob("spot_jax/**/*.py")
    }
    assert source_packages | {"spot_jax.configs"} == set(declared_packages)


def test_local_launcher_sets_process_ids_and_propagates_failure_status(launch):
    script = 'echo "$SPOT_PROCESS_ID/$SPOT_NUM_PROCESSES"; exit $((SPOT_PROCESS_ID == 1 ? 7 : 0))'
    result = launch("local", "3", "sh", "-c", script)
    assert sorted(result.stdout.split()) == ["0/3", "1/3", "2/3"]
    assert result.returncode == 7


def test_local_launcher_forwards_signal_to_every_process():
    script = "trap 'echo saved; exit 143' TERM; echo ready; while :; do sleep 0.05; done"
    command = [LAUNCH_DIRECTORY / "local.sh", "2", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        assert [launcher.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        launcher.send_signal(signal.SIGTERM)
        assert launcher.stdout.read() == "saved\n" * 2
    assert launcher.returncode == 143

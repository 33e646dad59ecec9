"""Against moto's S3 server, on this machine."""

from contextlib import ExitStack

import boto3
import pytest
import ray
import safetensors.torch
from loky import ProcessPoolExecutor

from learner.cli.export import export
from learner.driver.actor_lifecycle import Workers
from learner.settings.validation import Settings
from learner.storage import tensor_files
from learner.storage.run_folder import RunFolder
from rewards.base.errors import InputError
from tests.runs import assert_equal, lines, weights

pytestmark = pytest.mark.cluster


class Bucket:
    def __init__(self, port):
        self.query = f"?endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
        self.client = boto3.client("s3", "us-east-1", endpoint_url=f"http://127.0.0.1:{port}")
        self.client.create_bucket(Bucket="runs")

    def at(self, path):
        return f"s3://{path}{self.query}"

    def files(self, prefix):
        found = self.client.list_objects_v2(Bucket="runs", Prefix=prefix).get("Contents", [])
        return [entry["Key"] for entry in found if not entry["Key"].endswith("/")]

    def read(self, key):
        return self.client.get_object(Bucket="runs", Key=key)["Body"].read()


def serve():
    """In another process, since vLLM's CPU build can't start in one that has imported Flask."""
    from moto.server import ThreadedMotoServer

    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    return server.get_host_and_port()[1]


@pytest.fixture(scope="module")
def bucket():
    """Its Ray is its own, since actors get their credentials from the environment."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "made-up")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        ray.shutdown()
        server = ProcessPoolExecutor(1)
        yield Bucket(server.submit(serve).result())
        ray.shutdown()
        server.shutdown(kill_workers=True)


def test_a_run_saves_prunes_resumes_and_exports(bucket, build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = {"checkpoint_dir": bucket.at("runs/first"), "checkpoint_interval": 1}
    first = build(output_dir=tmp_path / "run", num_learners=1, **keys)
    with monkeypatch.context() as patch:
        patch.delattr(tensor_files, "write")  # The learner does that.
        states = [first.train() and weights(first, "state") for _ in range(3)]
        expected = weights(first)
        first.save_model(bucket.at("runs/saved"))
        first.stop()
    files = bucket.files("first/")
    assert [key.split("/")[1] for key in files] == 3 * ["000002"] + 3 * ["000003"]

    export(str(tmp_path / "run"), bucket.at("runs/exported"), False, {})
    for name in ("saved", "exported"):
        assert_equal(safetensors.torch.load(bucket.read(f"{name}/model.safetensors")), expected)
        assert {f"{name}/config.json", f"{name}/tokenizer.json"} <= {*bucket.files(name)}
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    with pytest.raises(InputError, match="isn't an empty folder"):
        export(bucket.at("runs/first"), bucket.at("runs/saved"), False, {})

    bucket.client.put_object(Bucket="runs", Key=files[-1], Body=bucket.read(files[-1])[:-4])
    second = build(output_dir=tmp_path / "run", **keys)
    assert_equal(weights(second, "state"), states[1])
    second.train()
    assert [m["training_iteration"] for m in lines(tmp_path / "run/metrics.jsonl")] == [1, 2, 3]


def test_a_misspelled_bucket_is_refused_before_the_model_loads(
    bucket, build, tmp_path, monkeypatch
):
    monkeypatch.delattr(Workers, "start_runners")
    with pytest.raises(InputError, match="checkpoint_dir: can't write to rnus/first"):
        build(output_dir=tmp_path, checkpoint_dir=bucket.at("rnus/first"))


def test_a_trials_name_goes_into_the_path_and_not_the_query(bucket, tmp_path):
    with ExitStack() as locks:
        folder = RunFolder(tmp_path, "trial_1", Settings(checkpoint_dir=bucket.at("runs/a")), locks)
        folder.checkpoints.at(1).write("file", b"")
    assert bucket.files("a/") == ["a/trial_1/000001/file"]

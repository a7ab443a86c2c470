"""A real Ray of two nodes. Start it only through `namespaces.run_isolated`, with `environment`."""

import os
import signal
import time

import psutil


def environment(folder, scratch):
    """Return the settings that keep Ray from looking beyond this machine. `scratch` is a short path, for sockets."""
    home = folder / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # without this file, Ray asks each cloud's metadata server
    return {
        "HOME": str(home),
        "RAY_TMPDIR": scratch,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback, in place of the address that leads to a public DNS server
        # Given these, Ray does not ask Google's metadata server for them.
        "TPU_NAME": "none",
        "TPU_WORKER_ID": "0",
        "TPU_ACCELERATOR_TYPE": "none",
        "TPU_TOPOLOGY": "none",
        "RAY_TRAIN_METRICS_ENABLED": "0",
        "RAY_health_check_initial_delay_ms": "0",
        "RAY_health_check_period_ms": "500",
    }


def train_on_two_nodes(folder, settings, refused):
    """Kill the second node after step 2, and stop the run at step 4. Returns what the driver saw."""
    assert os.getpid() == 1 and os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    from ray.cluster_utils import Cluster

    import truetune
    from truetune.runs.folder import RunFolder

    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 80 << 20}
    cluster = Cluster(True, head_node_args=node | {"include_dashboard": False}, enable_token_auth=False)
    before = set(psutil.Process().children())
    cluster.add_node(**node)
    second = set(psutil.Process().children()) - before
    os.environ["RAY_ADDRESS"] = cluster.address
    run = RunFolder(settings["output_dir"])
    seen = {"steps": []}

    def disturb(line):
        if "loss" not in line:
            return
        seen["steps"].append(line["step"])
        if seen["steps"] == [1, 2]:
            while not run.checkpoint_steps():
                time.sleep(0.05)
            seen["device"] = dict(run.state().summary)["device"]
            for process in [each for parent in second for each in (parent, *parent.children(recursive=True))]:
                process.kill()
        if line["step"] == 4:
            os.kill(os.getpid(), signal.SIGTERM)

    try:
        truetune.train(**settings, callbacks=[disturb])
    except truetune.Interrupted as stop:
        seen["stop"] = str(stop)
    seen["notices"] = [notice.text for notice in run.state().notices]
    try:
        truetune.train(**refused)
    except truetune.InputError as error:
        seen["refusal"] = str(error)
    return seen

"""Takes the pictures of docs/mlflow.md, after two nights on the demo's rows. It needs `chromium` on the PATH.

    python docs/screenshots.py [FOLDER]

A FOLDER keeps the runs for the next time.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path

import httpx
from playwright.sync_api import Page, sync_playwright

import regraft

DOCS = Path(__file__).absolute().parent
DEMO = DOCS.parent / "configs" / "demo.yaml"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def serving(words: list[str], health: str, port: int) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-m", *words, "--port", str(port)], stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not answers(f"http://127.0.0.1:{port}{health}"):
                time.sleep(1)
            yield
        finally:
            server.terminate()


def answers(url: str) -> bool:
    with suppress(httpx.HTTPError):
        return httpx.get(url).is_success
    return False


def two_nights() -> regraft.Result:
    header, *rows = (DEMO.parent / "demo" / "train.csv").read_text().splitlines()
    settings = {"name": "support", "data.train": "support.csv", "gate.hold_suspicious": False, "train.max_steps": 40}
    for kept in (rows[::20], rows)[Path("support.csv").exists() :]:
        Path("support.csv").write_text("\n".join([header, *kept]))
        result = regraft.train(DEMO, settings | {"retrain.max_shrink": 1, "lora.rank": 8 if kept != rows else 16})
    return result


def deployed() -> str:
    """The id of a deployment that never runs."""
    words = ["work-pool", "create", "nights", "--type=process", "--overwrite"]
    subprocess.run([sys.executable, "-m", "prefect", "--no-prompt", *words], check=True)
    command = [sys.executable, "-m", "regraft", "deploy", str(DEMO), "--name=support", "--pool=nights", "--json"]
    return str(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["id"])


def shoot(page: Page, name: str, expected: str) -> None:
    page.get_by_text(expected).first.wait_for()
    page.wait_for_timeout(3000)  # Charts and tables come after the text.
    page.screenshot(path=DOCS / "screenshots" / f"{name}.png")


def shoot_all(page: Page, mlflow: str, prefect: str, result: regraft.Result) -> None:
    page.goto(f"{mlflow}/#/experiments/1/runs/{result.mlflow_run_id}")
    page.get_by_text("Model training").click()
    page.get_by_role("button", name="Close").first.click()  # MLflow's assistant
    page.goto(f"{mlflow}/#/experiments/1/runs/{result.mlflow_run_id}")
    shoot(page, "run", "Promoted as version 2")
    page.goto(f"{mlflow}/#/experiments/1/runs?compareRunsMode=ARTIFACT")
    shoot(page, "comparison", "promoted v1")
    page.goto(f"{mlflow}/#/models/support/versions/2")
    shoot(page, "version", "What changed")
    wanted = {"flow_runs": {"name": {"any_": [result.run_dir.name]}}}
    page.goto(f"{prefect}/runs/flow-run/{httpx.post(f'{prefect}/api/flow_runs/filter', json=wanted).json()[0]['id']}")
    page.get_by_role("button", name="Dismiss").click()
    page.get_by_text("Details", exact=True).click()
    page.set_viewport_size({"width": 1440, "height": 1150})
    shoot(page, "flow_run", "Promoted as version 2")
    page.goto(f"{prefect}/deployments/deployment/{deployed()}/run")
    shoot(page, "form", "Force a run")


def main() -> None:
    ports = free_port(), free_port()
    mlflow, prefect = (f"http://127.0.0.1:{port}" for port in ports)
    with ExitStack() as stack:
        folder = Path(sys.argv[1] if sys.argv[1:] else stack.enter_context(tempfile.TemporaryDirectory())).absolute()
        folder.mkdir(exist_ok=True)
        stack.enter_context(chdir(folder))
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        os.environ |= {"REGRAFT_HOME": str(folder / ".regraft"), "PREFECT_HOME": str(folder / "prefect")}
        os.environ |= {"PREFECT_API_URL": f"{prefect}/api", "PREFECT_UI_STATIC_DIRECTORY": str(folder / "ui")}
        os.environ["PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT"] = "false"
        stack.enter_context(serving(["prefect", "server", "start", "--analytics-off"], "/api/health", ports[1]))
        result = two_nights()
        stack.enter_context(serving(["regraft", "ui"], "/health", ports[0]))
        browser = stack.enter_context(sync_playwright()).chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.route(lambda url: not url.startswith(("http://127.0.0.1", "blob:")), lambda route: route.abort())
        shoot_all(page, mlflow, prefect, result)


if __name__ == "__main__":
    main()

"""When a flow run that is submitted again cannot go on with the data that it began with."""

import shutil

from regraft import load_config
from regraft.runs.resume import restore_resume_point
from regraft.runs.validation import RunInputs
from regraft.tracking.requests import ResumePoint, remember_resume_point
from regraft.tracking.tracker import Tracker


def test_it_begins_anew_with_other_settings_or_without_its_data(config_file, caplog):
    def restored(flow_run="one", **overrides):
        return restore_resume_point(load_config(config_file, overrides), inputs.files, flow_run)

    run = (inputs := RunInputs(load_config(config_file))).validate()
    point = ResumePoint(request=inputs.request, base=run.base.pin, run=run.name, data=run.data.folder.name)
    remember_resume_point(Tracker("tiny", run.name), "one", 1, point)
    assert (restored(), restored("another"), "WARNING" in caplog.text) == (point, None, False)
    assert (restored(seed=1), "have changed" in caplog.text) == (None, True)
    shutil.rmtree(run.data.folder)
    assert (restored(), "storage is not set" in caplog.text) == (None, True)

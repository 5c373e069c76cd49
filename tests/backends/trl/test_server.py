"""`attach` with the client of a real server."""

from swiftlite import attach, load_engine
from tests.backends.remote.target import ADMIN_KEY
from tests.support import oracle, trl
from tests.support.engines import probe
from tests.support.servers import served


def test_tools_and_masks_on_a_server(tmp_path):
    settings = trl.tool_caller()
    with (
        load_engine(settings["model"], tokenizer=settings["processing_class"], share_weights=False) as local,
        served(local, admin_key=ADMIN_KEY) as server,
        load_engine(server.url, "remote", admin_key=ADMIN_KEY) as engine,
    ):
        attach(trainer := trl.make_trainer(tmp_path, tools=[trl.double], **settings), engine)
        calls = trl.record(trainer)
        trainer.train()
        assert len(calls) > 2
        oracle.assert_matches(trainer.model, probe(local))

        attach(trainer := trl.make_trainer(tmp_path, model=trainer.model, top_k=4), engine)
        calls = trl.record(trainer)
        trainer.train()
        assert [len(call.masks[0][0]) for call in calls] == [4, 4]

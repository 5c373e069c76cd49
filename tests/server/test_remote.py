"""One round of training through the remote backend. The slow suites under tests/backends/remote have the rest."""

from swiftlite import check_parity, load_engine
from tests.backends.remote.conftest import word_tokenizer
from tests.support import models, oracle
from tests.support.engines import assert_idle, ids_of, probe
from tests.support.servers import served


def test_generates_and_takes_weights(load):
    local, trained = load(models.small(), tokenizer=word_tokenizer(), share_weights=False), models.small(seed=1)
    with served(local, admin_key="key") as server, load_engine(server.url, "remote", admin_key="key") as engine:
        assert ids_of(probe(engine)) == ids_of(probe(local))
        assert engine.update_weights(trained).version == local.weight_version == 1
        oracle.assert_matches(trained, probe(engine))
        assert check_parity(engine, trained).weights_match
        assert_idle(engine)

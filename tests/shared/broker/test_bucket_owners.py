import json
import zipfile

import pytest

from modelyard.broker import backups
from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.rows import Endpoints
from modelyard.broker.connection import connect
from tests.support import buckets_page
from tests.support.stack import REPOSITORY


async def test_a_service_reads_any_bucket_but_writes_only_where_the_catalog_names_it(settings):
    async with connect(settings, service="deployer") as deployer, connect(settings, service="gateway") as gateway:
        await deployer.bucket(catalog.ENDPOINTS).put("a", Endpoints(urls=["here"]))
        endpoints = gateway.bucket(catalog.ENDPOINTS)
        for write in (endpoints.put("a", Endpoints(urls=[])), endpoints.delete("a")):
            with pytest.raises(RuntimeError, match="the deployer owns it"):
                await write
        assert await endpoints.get("a") == Endpoints(urls=["here"])


def test_the_page_of_buckets_is_current():
    assert (REPOSITORY / "docs/reference/buckets.md").read_text() == buckets_page.page(), "run `make docs`"


def test_a_backup_still_holds_every_stream_of_the_first_format():
    with zipfile.ZipFile(REPOSITORY / "tests/formats/format-1.zip") as archive:
        assert set(json.loads(archive.read("backup.json"))["streams"]) <= set(backups.STREAMS)

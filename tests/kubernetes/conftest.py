import pytest

from tests.kubernetes.cluster import started


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with started(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def tmp_path(cluster, request):
    """Within the one folder that the cluster can write. Its name is also that of a namespace."""
    (folder := cluster.folder / request.node.name[5:45].strip("_")).mkdir()
    yield folder
    cluster.kubectl("delete", "jobs", "--all", "--all-namespaces")

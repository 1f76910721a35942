LONGEST_FILES = ("test_cuda.py", "test_any_network.py", "test_train_retinaface.py", "test_docs.py", "test_export.py")
LONGEST_FILES += ("test_part_search.py", "test_fastest.py", "test_transfer.py", "test_own_model.py", "test_package.py")
LONGEST_FILES += ("test_precision.py", "test_any_task.py", "test_prune_resume.py", "test_stored.py", "test_resume.py")


def pytest_configure(config):
    """The process that only hands tests to its workers does not import PyTorch."""
    if hasattr(config, "workerinput") or not config.getoption("numprocesses", None):
        config.pluginmanager.import_plugin("shared_fixtures")


def pytest_collection_modifyitems(items):
    """The longest files start first, so that the workers end together."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)

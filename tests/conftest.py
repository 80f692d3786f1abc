def pytest_addoption(parser):
    parser.addoption(
        "--libraries", default="numpy,torch", help="the array libraries that tests/suite runs on"
    )

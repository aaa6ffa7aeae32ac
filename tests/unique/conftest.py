from tests.interop.go import go, go_program, start_go  # noqa: F401

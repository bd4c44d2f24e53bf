from tests.support.processes import run


def test_a_row_is_old_or_new_wherever_a_file_size_limit_stops_its_write(tmp_path):
    done = run(
        """
        import contextlib, resource
        from kvlog_store.folder.tables import ROW_BYTES, Table

        table = Table(sys.argv[1], str)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        for limit in range(ROW_BYTES):
            table.write(0, "a" * 400, None)
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
            with contextlib.suppress(OSError):
                table.write(0, "b" * 400, None)
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            print(table.read(0))
        """,
        tmp_path / "table",
    )
    assert set(done.stdout.split()) == {"a" * 400, "b" * 400}

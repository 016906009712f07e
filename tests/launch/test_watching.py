import tracemalloc

from nvfp4_rl.launch import watching


def test_a_line_without_an_end_costs_no_memory(tmp_path, monkeypatch):
    sizes = []
    monkeypatch.setattr(watching, "show", lambda text: sizes.append(len(text)))
    with (tmp_path / "log").open("wb") as file:
        file.truncate(200 << 20)
    tracemalloc.start()
    try:
        watching.Log(tmp_path / "log").finish()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (sum(sizes), peak < 20 << 20) == ((200 << 20) + 1, True)


def test_text_is_shown_once_and_whole_wherever_it_is_cut(tmp_path, capsys):
    log = watching.Log(tmp_path / "log")
    for byte in "50% 🙂\r100%\n".encode():
        log.forward()
        with log.path.open("ab") as file:
            file.write(bytes([byte]))
    log.finish()
    assert capsys.readouterr().out == "50% 🙂\r100%\n"

from nearfab.stages.bitstream import STAGE


def test_only_switching_a_tool_of_this_board_makes_it_stale(make_job, fake_program, monkeypatch):
    run = make_job().run
    monkeypatch.setattr(type(run), "digest", lambda self, name: name)
    for name in ("one", "two"):
        fake_program(name, "")
    seen = [STAGE.depends(run)]
    monkeypatch.setenv("NEXTPNR_ECP5", "one")
    assert STAGE.depends(run) == seen[0]
    for variable, name in ("YOSYS", "one"), ("YOSYS", "two"), ("NEXTPNR_ICE40", "one"):
        monkeypatch.setenv(variable, name)
        assert STAGE.depends(run) not in seen
        seen.append(STAGE.depends(run))

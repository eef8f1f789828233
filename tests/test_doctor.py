import os

from serial.tools.list_ports_common import ListPortInfo

from nearfab import doctor


def test_doctor_opens_only_the_port_that_is_named(monkeypatch, tmp_path):
    ours, theirs = os.openpty()
    listed = ListPortInfo("/made/up")
    listed.vid, opened, real = 0x0403, [], doctor.SerialPipe
    monkeypatch.setattr(doctor.list_ports, "comports", lambda: [listed])
    monkeypatch.setattr(
        doctor, "SerialPipe", lambda port, *a, **k: opened.append(port) or real(port, *a, **k)
    )

    findings = {finding.name: finding.status for finding in doctor.examine()}
    assert findings["Yosys"] == findings["/made/up"] == "ok"
    assert "failed" not in findings.values() and not opened
    assert doctor.examine(os.ttyname(theirs))[-1].status == "ok"
    assert opened == [os.ttyname(theirs)]
    assert doctor.examine(str(tmp_path / "nothing"))[-1].status == "failed"
    os.close(ours)
    os.close(theirs)

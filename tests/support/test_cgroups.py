from tensorkiln.support import cgroups


def test_limits_are_read_from_both_versions_of_control_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    assert cgroups.cpu_quotas() == cgroups.memory_limits() == []
    files = {
        "membership": "4:memory:/m\n3:cpuset:/x\n2:cpu,cpuacct:/hidden\n0::/a/b\n",
        "cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
        "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        "a/b/cpu.max": "max 100000\n",
        "a/cpu.max": "350000 100000\n",
        "memory/m/memory.limit_in_bytes": "8192\n",
        "a/b/memory.max": "max\n",
        "a/memory.max": "4096\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (cgroups.cpu_quotas(), cgroups.memory_limits()) == ([1, 3], [8192, 4096])

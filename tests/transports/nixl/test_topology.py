"""Which RDMA ports a worker on a GPU takes, on the PCI layouts of common servers."""

from pathlib import Path

import pytest

from akv_nixl import ucx


@pytest.fixture
def choice(sysfs, opened, created, monkeypatch):
    """Return the ports that a worker gets whose GPU is at that place, and its limit on rails."""

    def choice(place, node=0, config=""):
        monkeypatch.setattr(ucx.Ucx, "gpu", sysfs.pci(place, node))
        _, (tcp, *ports) = opened(config)
        assert tcp == "lo"
        settings = dict(each.split("=") for each in created[-1]["engine_config"].split(","))
        return [int(port[5:-2]) for port in ports], settings.get("MAX_RMA_RAILS")

    return choice


@pytest.fixture
def card_for_each_gpu(sysfs):
    for card in range(4):
        sysfs.card(card, f"root{card}/switch/a/card", node=card // 2)
    sysfs.card(4, "root4/storage", node=0)


def test_a_gpu_takes_the_card_on_its_own_switch(card_for_each_gpu, choice):
    found = [choice(f"root{gpu}/switch/b/gpu", node=gpu // 2) for gpu in range(4)]
    assert found == [([gpu], None) for gpu in range(4)]


def test_a_gpu_with_no_card_on_its_switch_takes_those_of_its_numa_node(card_for_each_gpu, choice):
    assert choice("root9/gpu", node=1) == ([2, 3], None)


def test_a_port_that_goes_down_gives_way_to_the_next_nearest(card_for_each_gpu, sysfs, choice):
    sysfs.port(2, state="1: DOWN")
    assert choice("root2/switch/b/gpu", node=1)[0] == [3]


def test_only_a_change_of_its_own_ports_makes_an_agent_outdated(
    card_for_each_gpu, sysfs, opened, monkeypatch
):
    monkeypatch.setattr(ucx.Ucx, "gpu", sysfs.pci("root0/switch/b/gpu"))
    inlet, _ = opened()
    sysfs.port(1, state="1: DOWN")
    assert not inlet.outdated()
    sysfs.port(0, state="1: DOWN")
    assert inlet.outdated()


def test_a_slow_card_is_passed_over_however_near(sysfs, choice):
    sysfs.card(0, "root0/switch/a/management", gigabits=25)
    sysfs.card(1, "root1/card")
    assert choice("root0/switch/b/gpu")[0] == [1]


@pytest.mark.parametrize(
    ("cards", "gigabits", "rails"), [(4, 100, "4"), (8, 100, "5"), (8, 400, "2")]
)
def test_a_write_gets_as_many_rails_as_the_gpus_link_can_feed(
    sysfs, choice, cards, gigabits, rails
):
    for card in range(cards):
        sysfs.card(card, f"root/switch/{card}/card", gigabits=gigabits)
    assert choice("root/switch/b/gpu") == (list(range(cards)), rails)
    assert choice("root/switch/b/gpu", config="MAX_RMA_RAILS=1")[1] == "1"


def test_ports_that_the_user_names_stand_and_those_left_out_are_not_chosen(
    card_for_each_gpu, choice
):
    assert choice("root0/switch/b/gpu", config="NET_DEVICES=lo,mlx5_2:1,mlx5_3:1")[0] == [2, 3]
    assert choice("root0/switch/b/gpu", config="NET_DEVICES=^mlx5_0")[0] == [1, 4]


def test_all_ports_are_kept_where_sys_does_not_show_the_gpu(card_for_each_gpu, opened, monkeypatch):
    monkeypatch.setattr(ucx.Ucx, "gpu", Path("/sys/bus/pci/devices/ffff:ff:ff.f"))
    assert len(opened()[1]) == 1 + 5


def test_a_cache_in_host_memory_leaves_the_choice_to_ucx(card_for_each_gpu, opened):
    assert len(opened()[1]) == 1 + 5

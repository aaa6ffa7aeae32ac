"""Sentry reads a monitor's cron spec with cronsim, which must find the ticks that soloq makes."""

import random
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim

from soloq import UsageError
from soloq.contrib.crontab import plain_crontab
from soloq.features.schedules import cron

ZONE = ZoneInfo("Europe/Paris")
TERMS = [
    "* 0 */15 5/20 50-10 7,8,9 */30,7 ?",
    "* 9 22-2 */6 0-23 3,4 1/12",
    "* ? 1 */2 */10 28-3 l lw 1-31 *,5 15,l",
    "* * * jan nov-feb */3 march,oct",
    "* ? sat-sun monday 1/2 */2 7 fri-mon friL 7l fri#2 sun#l mon,tue#1 0-6",
]


def assert_same_ticks(spec):
    timing = cron.parse(spec, ZONE)
    # The clocks change in the night after each of these.
    spring, autumn = (datetime(2027, *day, 23, 55, tzinfo=ZONE) for day in [(3, 27), (10, 30)])
    # For a time that the spring skips, such as 2:30, Sentry expects 3:00 and soloq ticks at 3:30.
    for start in [spring, autumn] if timing.is_interval or 2 not in timing.hours else [autumn]:
        theirs, moment = CronSim(plain_crontab(spec, timing), start), round(start.timestamp() * 1000)
        for _ in range(20):
            moment = timing.after(moment)
            if 2 in timing.hours and moment > (start + timedelta(140)).timestamp() * 1000:
                break
            assert next(theirs).timestamp() * 1000 == moment, (spec, plain_crontab(spec, timing))


@pytest.mark.parametrize(
    ("spec", "sent"),
    [
        ("0 9 * * sat-sun", "0 9 * * 0,6"),
        ("0 9 * * Monday", "0 9 * * 1"),
        ("0 22-2 * * *", "0 0-2,22-23 * * *"),
        ("0 9 * * friL", "0 9 * * 5L"),
        ("0 9 * * 1/2", "0 9 * * 1,3,5"),
        ("*/15 9 * * mon, fri", "*/15 9 * * 1,5"),
        ("@hourly", "0 * * * *"),
    ],
)
def test_a_spec_is_sent_as_numbers(spec, sent):
    assert plain_crontab(spec, cron.parse(spec, ZONE)) == sent
    assert_same_ticks(spec)


def test_any_spec_means_the_same_to_sentry():
    choose = random.Random(1).choice
    for _ in range(150):
        spec = " ".join(choose(terms.split()) for terms in TERMS)
        try:
            cron.parse(spec, ZONE)
        except UsageError:
            continue
        assert_same_ticks(spec)

import gzip
import json
import os
import tracemalloc
from functools import partial
from pathlib import Path

import pytest

from shoal.loadtest.traffic.traces import TraceReading, read_trace
from shoal.services.infra.errors import ShoalError

gzipped = partial(gzip.compress, mtime=0)  # or test names would differ from one process to the next

EXPECTED = [(0, 1200, 30), (0.75, 2000, 4), (1200.5, 300, 1500)]
CLEAN = "time,prompt_tokens,output_tokens\n10.5,1200,30\n11.25,2000,4\n1211,300,1500\n"
HEADER = "time,prompt_tokens,output_tokens\n"


@pytest.fixture
def read(tmp_path):
    def read(content, most=100, **reading):
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path, most, TraceReading(**reading))

    return read


def plain(load):
    return [(one.at_s, one.prompt_tokens, one.output_tokens) for one in load.requests]


def dated(*times):
    rows = (f"{time};{p};{o}\r\n" for time, (_, p, o) in zip(times, EXPECTED, strict=True))
    return "TIMESTAMP;ContextTokens;GeneratedTokens\r\n" + "".join(rows)


def stamped(*times, **more):
    """Under the names that both Mooncake and guidellm use, last row first."""
    rows = [
        {"timestamp": time, "input_length": p, "output_length": o, **more}
        for time, (_, p, o) in zip(times, EXPECTED, strict=True)
    ]
    return "".join(json.dumps(row) + "\n\n" for row in reversed(rows))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        gzipped(CLEAN.encode("utf-8-sig")),
        "Café traffic, March\n\n".encode("cp1252") + CLEAN.replace("\n", "\n,,\n\n").encode(),
        "sep=;\nTime (s);Prompt Tokens;OUTPUT-TOKENS\n"
        "10,5;1.200;30\n11,25;2.000;4\n1.211;300;1.500",
        'time,prompt_tokens,output_tokens\n"1,211.0",300,"1,500"\n11.25,"2,000",4.0\n10.5,1200,30',
        "at_ms;input_tokens;completion_tokens\n"
        "10 500;1 200;30\n11 250;2 000;4\n1 211 000;300;1 500",
        HEADER
        + "1700000000000,1200,30\n1700000000750,2000,4\n"
        + HEADER
        + "1700001200500,300,1500",
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5,a,1200,30,0,b\n5.5,a,77,0,0,b\n5.75,a,2000,4,0,b\n1205.5,a,300,1500,0,b\n",
        stamped(0, 750, 1200500, hash_ids=[]),
        stamped(0, 0.75, 1200.5),
        dated(
            "2023-11-16 23:50:00.0000000", "2023-11-16 23:50:00.7500000", "2023-11-17 00:10:00.5"
        ),
        dated("2023-11-16T23:50:00Z", "2023-11-17T00:50:00.75+01:00", "Nov 17, 2023 12:10:00.5 AM"),
        dated("01.02.2023 23:50:00", "01.02.2023 23:50:00,75", "02.02.2023 00:10:00,5"),
        dated("12/01/2023 23:50:00", "12/01/2023 23:50:00.75", "13/01/2023 00:10:00.5"),
        dated("1/12/23 11:50:00 PM", "1/12/23 11:50:00.75 PM", "1/13/23 12:10:00.5 AM"),
        dated("01/02/2023 10:00:00", "01/02/2023 10:00:00.75", "01/02/2023 10:20:00.5"),
        dated(
            "16/Nov/2023:23:50:00 +0000",
            "Nov 16, 2023 @ 23:50:00.75",
            "2023-11-17 00:10:00.5 +0000 UTC",
        ),
        dated("20231116235000", "2023-11-16 23:50:00.75", "2023-11-17 00:10:00.5"),
        dated("10:00:00", "10:00:00.75", "10:20:00.5"),
        "date,time,prompt_tokens,output_tokens\n2023-11-16,23:50:00,1200,30\n"
        "2023-11-16,2023-11-16 23:50:00.75,2000,4\n2023-11-17,00:10:00.5,300,1500",
        "timestamp,input_length,output_length\n"
        "1700000000,1200,30\n1700000000.75,2000,4\n1700001200.5,300,1500",
        "prompt,time,prompt_tokens,output_tokens\n# saved by hand, in March\n"
        '"# Task",10.5,1200,30\n#,11.25,2000,4\nx,1211,300,1500',
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(read, content):
    assert plain(read(content)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message", "remedy"),
    [
        (
            dated("01/02/2023 23:50:00", "01/02/2023 23:50:00.75", "02/02/2023 00:10:00.5"),
            "row 2: TIMESTAMP is '01/02/2023 23:50:00', and its day, month and year have two",
            {"date_order": "dmy"},
        ),
        (
            dated("24-01-13 23:59:59.5", "24-01-14 00:00:00.25", "24-01-14 01:00:00"),
            "row 2: .* give --date-order",
            {"date_order": "ymd"},
        ),
        (
            HEADER + '"1,500",1200,30\n"2,250",2000,4\n',
            "row 2: .* give --decimal-mark",
            {"decimal_mark": ","},
        ),
        (
            "time;prompt_tokens;output_tokens\n1,000;1200;30\n1,750;2000;4\n",
            "row 2: time is '1,000', and it may have a decimal mark or a thousands mark",
            {"decimal_mark": ","},
        ),
        (dated(45246, 45246 + 0.75 / 86400, 45247), "count of days", {"time_unit": "days"}),
        (stamped(0, 750, 2000), "seconds or milliseconds; give --time-unit", {"time_unit": "ms"}),
        (stamped(0, 0.75, 2, hash_ids=[]), "give --time-unit", {"time_unit": "s"}),
    ],
)
def test_an_ambiguous_trace_is_refused_until_a_flag_settles_it(read, content, message, remedy):
    with pytest.raises(ShoalError, match=message):
        read(content)
    assert plain(read(content, **remedy))[:2] == EXPECTED[:2]


def test_guidellms_seconds_are_not_taken_for_mooncakes_milliseconds(read):
    rows = "".join(f"{time},100,10\n" for time in (0, 0.75, 1.5, 3.25))
    assert read("timestamp,input_length,output_length\n" + rows).rate == pytest.approx(3 / 3.25)


def test_whole_numbers_too_close_to_be_milliseconds_are_asked_about(read):
    with pytest.raises(ShoalError, match="give --time-unit"):
        read(stamped(0, 1, 3, hash_ids=[]))


def test_whole_numbers_far_apart_are_said_to_be_taken_for_seconds(read):
    assert "taken to be seconds" in read(HEADER + "0,9,9\n750,9,9\n").notes[0]
    assert not read(HEADER + "0,9,9\n750,9,9\n", time_unit="s").notes


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header row that names a prompt length"),
        (HEADER, "has no requests"),
        (
            HEADER + "1,2,3\n\n2,-5,3\n",
            "row 4: prompt_tokens is '-5', and it is not a whole number",
        ),
        (HEADER + "1,2.5,3\n", "row 2: prompt_tokens is '2.5'"),
        (HEADER + "1,2\n", "row 2: output_tokens is empty"),
        (HEADER + "#DIV/0!,2,3\n", "row 2: time is '#DIV/0!'"),
        (HEADER + "1,5,2,3\n", "row 2: it has 4 cells, and the header has 3"),
        (HEADER + "23:59:59,2,3\n00:00:01,2,3\n", "row 3: .* may be of the next day"),
        (HEADER[:-1] + ',note\n0,2,3,"oops\n1,2,3,x\n', "row 2: .* is a quote left open"),
        (HEADER + "17:04.0,2,3\n", "row 2: .* lost its date and hour"),
        (
            HEADER + "1,2,3\n2024-01-01 10:00,2,3\n",
            "row 3: .* a date, and the first row has a number",
        ),
        ("time,input_length,prompt_tokens,output_tokens\n1,2,3,4", "mean the same"),
        ('{"prompt_tokens": 1, "output_tokens": true}', "row 1: output_tokens is True"),
        (
            '{"prompt_tokens": 1, "output_tokens": 1}\n{"prompt',
            "row 2: not JSON: unterminated string",
        ),
        ('{"input_length": 99, "output_length": 1, "hash_ids": [1, 2]}', "give --hash-tokens"),
        (gzipped(CLEAN.encode())[:-12], "cannot read"),
        (b"PK\x03\x04...", "a workbook"),
        pytest.param("x" * 9 * 2**20, "row 1: over 8 MiB long", id="an endless line"),
    ],
)
def test_a_bad_trace_is_refused_with_the_row_and_the_cause(read, content, message):
    with pytest.raises(ShoalError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (dated("11/16/2023 18:17", "11/16/2023 18:17", "11/16/2023 18:18"), "only to the minute"),
        (CLEAN.replace("time", "when"), "no column has a name for times"),
    ],
)
def test_times_that_were_lost_are_noted(read, content, note):
    [given] = read(content).notes
    assert note in given


def test_dates_from_a_pipe_are_not_guessed():
    source, sink = os.pipe()
    with open(sink, "w") as writer:
        writer.write(dated("01/02/2024 10:00", "02/02/2024 10:00", "03/02/2024 10:00"))
    with open(source), pytest.raises(ShoalError, match="give --date-order"):
        read_trace(Path(f"/dev/fd/{source}"), 10)


def test_names_that_are_not_unicode_stay_apart(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.csv")
    path.write_text("tenant,prompt_tokens,output_tokens\nMüller,1,1\nMöller,1,1", "cp1252")
    load = read_trace(path, 10)
    assert (load.name, *(one.tenant for one in load.requests)) == ("caf?.csv", "Müller", "Möller")


@pytest.mark.parametrize("pack", [bytes, gzipped], ids=["plain", "gzipped"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_a_name_is_read_in_each_encoding_however_late_it_comes(read, encoding, pack):
    start = "tenant,prompt_tokens,output_tokens,note\n" + f"a,2,2,{'x' * 1000}\n" * 70
    assert read(pack(f"{start}Müller,1,1,".encode(encoding))).requests[-1].tenant == "Müller"


def test_prefixes_are_kept_from_hash_ids_names_and_text(read):
    def sharing(content):
        first, second = read(content).requests
        pairs = zip(first.pieces, second.pieces, first.piece_ends(), strict=False)
        return max((end for ours, theirs, end in pairs if ours == theirs), default=0)

    rows = [{"input_length": 1100, "output_length": 1, "hash_ids": [0, 1, n]} for n in (2, 3)]
    texts = [{"prompt": "a" * 256 + end * 200, "max_tokens": 5} for end in "bc"]
    assert sharing("\n".join(map(json.dumps, rows))) == 1024
    assert sharing('input_length,output_length,hash_ids\n1100,1,"[0, 1, 2]"\n1100,1,0 1 3') == 1024
    assert (
        sharing("prompt_tokens,output_tokens,prefix_id,prefix_tokens\n" + "900,1,a,700\n" * 2)
        == 700
    )
    assert sharing("\n".join(map(json.dumps, texts))) == 64


def test_a_long_trace_is_read_in_the_room_of_what_is_kept(tmp_path):
    path = tmp_path / "long.csv"
    path.write_text(HEADER + "".join(f"{row},1000,10\n" for row in range(30_000, 0, -1)))
    tracemalloc.start()
    load = read_trace(path, 100)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [one.at_s for one in load.requests] == list(range(100))
    assert load.notes == ["only the earliest 100 of 30,000 requests are used"]
    assert peak_bytes < 500_000

from churn import Churn


def test_ten_thousand_calls_end_once_and_leave_nothing(serve):
    # Freed memory would wait in AddressSanitizer's quarantine, and look like a leak.
    settings = {"NIBBLE_KV_CACHE_TOKENS": "1024", "ASAN_OPTIONS": "quarantine_size_mb=8"}
    flags = ("--log-format", "json", "--threads", 1)
    with serve("llama-bf16", *flags, environment=settings) as server:
        churn = Churn(server, most_prompt_tokens=150, most_tokens=40)
        churn.run(16, lambda number: number >= 3000)
        warm = churn.resident_megabytes()
        churn.run(16, lambda number: number >= 10_016)
        assert churn.resident_megabytes() < 1.1 * warm
        counts = churn.check()
    assert counts["ok"] > 3000 and counts["cancelled"] > 1000

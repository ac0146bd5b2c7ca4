from fleettrain.errors import PeerError


def test_the_advice_ends_a_message_once_also_where_that_quotes_another():
    inner = PeerError("rank 1 has ended.")
    assert str(inner) == f"rank 1 has ended. {PeerError.advice}"
    outer = PeerError(f"server 0 reports: {inner}. It was in fit")
    assert str(outer) == f"server 0 reports: rank 1 has ended. It was in fit. {PeerError.advice}"

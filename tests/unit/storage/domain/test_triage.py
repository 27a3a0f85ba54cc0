from storage.domain.triage import Reason


def test_create_flag_for_every_reason_has_ascending_urgency():
    urgencies = [reason.create_flag("").urgency for reason in Reason]
    assert urgencies == sorted(urgencies)
    assert Reason.QUALITY_CONTROL.create_flag("").urgency == 0
    assert Reason.IDENTITY.create_flag("", severity=1).urgency < Reason.FINDINGS.create_flag("").urgency

import json

from daemon.monitoring.alerts import AlertDispatcher, run_alert_dispatcher
from daemon.monitoring.run_summary import build_run_summary
from storage.domain.triage import SIGHT_THREATENING_URGENCY
from storage.maintenance.erasure import erase_patient, find_case_records
from storage.models.alerts import Alert
from storage.models.review import Review
from storage.models.screening import Case
from tests.support.review import REFER_VERDICT, ROUTINE_VERDICT, extract_case_ids

URGENT_VERDICT = REFER_VERDICT | {"outcome": "urgent"}


def drain_webhook(webhook):
    """Return the non-zero counts of each notification that was received since the last call."""
    bodies = [webhook.requests.get()[1] for _ in range(webhook.requests.qsize())]
    return [{kind: count for kind, count in body["counts"].items() if count} for body in bodies]


def test_alert_dispatcher_on_urgent_verdict_notifies_both_channels_without_identifiers(
    create_review_harness, webhook, start_mail_server
):
    mail_server = start_mail_server()
    harness = create_review_harness(
        f"""[monitoring]
        webhook.url = "{webhook.url}"
        [monitoring.mail]
        host = "127.0.0.1"
        port = {mail_server.port}
        security = "none"
        sender = "fundusd@example.org"
        to = ["it@example.org"]
        urgent_to = ["lead@example.org"]"""
    )
    case_id = harness.add_case(name="Secret^Name")

    with run_alert_dispatcher(harness.site):
        harness.create_client("ann").submit_verdict(case_id, URGENT_VERDICT, note="Secret note")
        message = mail_server.handler.get(timeout=60)
        _, body = webhook.requests.get(timeout=60)

    assert message["To"] == "lead@example.org"
    for text in (message["Subject"] + message.get_content(), json.dumps(body)):
        assert "Urgent referrals to acknowledge: 1." in text and "/urgent" in text
        assert not any(identifier in text for identifier in ("Secret", "ID-001", "ACC001", "19600102"))


def test_alert_dispatcher_after_outage_and_restart_notifies_once(create_review_harness, webhook):
    harness = create_review_harness(f'[monitoring]\nwebhook.url = "{webhook.url}"')
    client = harness.create_client("ann")
    case_id = harness.add_case()
    client.submit_verdict(harness.add_case(), REFER_VERDICT)
    client.submit_verdict(case_id, URGENT_VERDICT)
    dispatcher = AlertDispatcher(harness.site)
    webhook.status_code = 503
    dispatcher.dispatch_alerts()
    dispatcher.dispatch_alerts()
    assert len(drain_webhook(webhook)) == 1

    webhook.status_code = 200
    harness.advance_clock(minutes=1)
    dispatcher.dispatch_alerts()
    assert drain_webhook(webhook) == [{"urgent_referral": 1}]

    assert client.submit_verdict(case_id, URGENT_VERDICT, note="A typing error.").status_code == 200
    AlertDispatcher(harness.site).dispatch_alerts()
    assert drain_webhook(webhook) == []


def test_sight_threatening_case_until_read_alerts_on_entry_and_at_deadline(
    create_review_harness, webhook, database_url
):
    harness = create_review_harness(f'[monitoring]\nwebhook.url = "{webhook.url}"', database_url=database_url)
    findings_id, unread_id, read_id = (harness.add_case() for _ in range(3))
    for case_id in (unread_id, read_id):
        harness.update_row(case_id, urgency=SIGHT_THREATENING_URGENCY)
    dispatcher = AlertDispatcher(harness.site)
    dispatcher.dispatch_alerts()
    harness.create_client("ann").submit_verdict(read_id, REFER_VERDICT)
    harness.advance_clock(hours=12)
    dispatcher.dispatch_alerts()
    assert drain_webhook(webhook) == [{"sight_threatening": 2}]

    harness.advance_clock(seconds=1)
    dispatcher.dispatch_alerts()
    dispatcher.dispatch_alerts()
    assert drain_webhook(webhook) == [{"sight_threatening_overdue": 1}]
    assert "past its review deadline" in build_run_summary(harness.site, harness.now).text
    page = harness.create_client("ann").get("/queue")
    assert extract_case_ids(page) == [unread_id, findings_id]
    assert [page.text.count(text) for text in ("Sight-threatening", "overdue since", "read by")] == [1, 1, 1]


def test_urgent_referral_until_acknowledged_stays_listed(create_review_harness, database_url):
    harness = create_review_harness(database_url=database_url)
    first_id, amended_id = harness.add_case(), harness.add_case()
    client = harness.create_client("ann")
    for case_id in (first_id, amended_id):
        client.submit_verdict(case_id, URGENT_VERDICT)
    client.submit_verdict(amended_id, ROUTINE_VERDICT, note="The wrong key.")
    harness.advance_clock(days=400)
    client = harness.create_client("ben")

    page = client.get("/urgent")
    assert (extract_case_ids(page), page.text.count("No longer urgent")) == ([first_id, amended_id], 1)
    for _ in range(2):
        assert client.submit_form("/urgent/acknowledge", alert=1, note="<b>Booked").status_code == 303
    assert "Reviewer BEN has already" in harness.create_client("cat").submit_form("/urgent/acknowledge", alert=1).text

    page = client.get("/urgent")
    assert extract_case_ids(page) == [amended_id, first_id] and "&lt;b&gt;Booked" in page.text
    assert "to acknowledge: 1" in client.get("/queue").text
    assert "nobody has acknowledged: 1." in build_run_summary(harness.site, harness.now).text

    erase_patient(
        harness.database, find_case_records(harness.database, min(harness.fetch_column(Case.id))), "test", "A request."
    )
    assert harness.fetch_column(Alert.case_id) == [amended_id]


def test_urgent_page_after_verdict_withdrawal_does_not_report_referral_as_downgraded(review_harness):
    client = review_harness.create_client("ann")
    client.submit_verdict(review_harness.add_case(), URGENT_VERDICT)
    review_harness.update_row(1, Review, verdict_id=None)

    page_text = client.get("/urgent").text
    assert "Verdict withdrawn" in page_text and "No longer urgent" not in page_text

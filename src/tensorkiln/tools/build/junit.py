"""A build's results as JUnit XML, which CI systems show as tests: one for each job."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from tensorkiln.tools.build.build import Report
from tensorkiln.tools.build.jobs import Status


def junit_xml(report: Report, seconds: float) -> bytes:
    statuses = [result.status for result in report.results]
    totals = {
        "name": "tensorkiln build",
        "tests": str(len(statuses)),
        "failures": str(statuses.count(Status.FAILED)),
        "errors": str(statuses.count(Status.CANCELLED)),
        "time": f"{seconds:.3f}",
    }
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals, skipped="0")
    for result in report.results:
        case = SubElement(suite, "testcase", classname=result.job.target, name=result.job.name)
        case.set("time", f"{result.seconds:.3f}")
        if result.status is Status.CANCELLED:
            SubElement(case, "error", message=_legal(report.error or "the build was interrupted"))
        elif result.error:
            text = _legal(result.error)
            SubElement(case, "failure", message=text.partition("\n")[0]).text = text
        else:
            SubElement(case, "system-out").text = f"built: {result.reason}" if result.reason else "unchanged"
    indent(root)
    content: bytes = tostring(root, encoding="utf-8", xml_declaration=True)
    return content + b"\n"


def _legal(text: str) -> str:
    """Errors quote names from model files, and XML has no way to hold most control characters."""
    return "".join(letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text)

"""A mock GDC server on the loopback interface, following its user guide, with fault injection."""

import hashlib
import json
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

STAR = (
    "# gene-model: GENCODE v36\ngene_id\tgene_name\tunstranded\ttpm_unstranded\tfpkm_uq_unstranded\n"
    "N_unmapped\t\t38\t\t\nENSG00000000003.15\tTSPAN6\t4\t9.5\t7.5\nENSG00000120217.14\tCD274\t5\t99.5\t{}\n"
)


class LoopbackGdc(ThreadingHTTPServer):
    def __init__(self, patients):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.hits, self.contents, self.requests = [], {}, []
        self.faults = defaultdict(list)  # for each path, the faults to inject into its next responses
        for n in range(patients):
            patient = f"TCGA-AA-{n:04d}"
            for kind, tail in {"frozen": "01A-01-TS1", "ffpe": "01Z-00-DX1", "normal": "11A-01-TS1"}.items():
                strategy = "Diagnostic Slide" if kind == "ffpe" else "Tissue Slide"
                content = f"{kind} {n} ".encode() * 500
                self.add(f"{kind}-{n}", f"{patient}-{tail}.F00D.svs", content, "Slide Image", strategy, patient)
            for kind, sample, value in (("rna", "01A", n + 0.5), ("normal-rna", "11A", 99)):
                content, aliquot = STAR.format(value).encode(), f"{patient}-{sample}-11R-A000-07"
                self.add(
                    f"{kind}-{n}",
                    f"{kind}{n}.tsv",
                    content,
                    "Gene Expression Quantification",
                    "RNA-Seq",
                    aliquot,
                )

    def add(self, file_id, name, content, data_type, strategy, entity):
        self.contents[file_id] = content
        hit = {"file_id": file_id, "file_name": name, "file_size": len(content), "access": "open"}
        hit |= {
            "md5sum": hashlib.md5(content).hexdigest(),
            "data_type": data_type,
            "experimental_strategy": strategy,
        }
        hit |= {
            "associated_entities": [{"entity_submitter_id": entity}],
            "cases.project.project_id": "TCGA-BRCA",
        }
        self.hits.append(hit | {"analysis.workflow_type": "STAR - Counts" if strategy == "RNA-Seq" else None})

    def search(self, query):
        tests = [test["content"] for test in query["filters"]["content"]]
        found = [hit for hit in self.hits if all(hit[test["field"]] in test["value"] for test in tests)]
        start, size = query.get("from", 0), min(query.get("size", 10), 10)
        fields = {field.partition(".")[0] for field in query["fields"].split(",")}
        page = [{field: hit[field] for field in fields} for hit in found[start : start + size]]
        pagination = {"count": len(page), "total": len(found), "size": size, "from": start}
        return {"data": {"hits": page, "pagination": pagination}, "warnings": {}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        reply = self.server.search(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        fault = self.pop_fault()
        if fault == "no hits":
            reply["data"]["hits"] = []
        self.send_body(json.dumps(reply).encode(), fault)

    def do_GET(self):
        if self.path == "/status":
            return self.send_body(b'{"data_release": "Data Release 1.0"}', self.pop_fault())
        content = self.server.contents.get(self.path.removeprefix("/data/"))
        return self.send_body(content or b"", self.pop_fault() or (None if content else 404))

    def pop_fault(self):
        self.server.requests.append((self.path, self.headers["Range"]))
        faults = self.server.faults[self.path]
        return faults.pop(0) if faults else None

    def send_body(self, body, fault):
        status = 200
        if isinstance(fault, int):
            status, body = fault, b"{}"
        elif fault in ("empty", "corrupt"):
            body = b"x" * len(body) * (fault == "corrupt")
        elif self.headers["Range"] and fault != "no range":
            status, body = 206, body[int(self.headers["Range"].removeprefix("bytes=").rstrip("-")) :]
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:1000] if fault == "cut" else body)

    def log_message(self, *args):
        pass

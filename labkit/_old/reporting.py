from labkit.api.report import report
from labkit.views.report import Report

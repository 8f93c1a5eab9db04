"""The experiments of Sarawgi et al., and boosting beside other tools."""
